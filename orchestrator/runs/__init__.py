"""A run's folder and journal, and all that is derived from them."""
