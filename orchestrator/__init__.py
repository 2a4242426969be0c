"""What runs on the user's machine: configs, plans, the lifecycle, costs and analysis."""
