"""What a study would take, worked out before anything is created."""
