"""A Slurm cluster, used from its login node."""
