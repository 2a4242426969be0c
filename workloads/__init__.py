"""What runs on the GPU machine. Knows nothing of clouds."""
