"""What goes to a machine, and what comes back."""
