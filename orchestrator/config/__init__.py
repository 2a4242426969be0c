"""Studies: their settings, their files, and the inputs that they name."""
