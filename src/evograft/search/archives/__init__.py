"""Ways for a population to choose parents and keep children."""
