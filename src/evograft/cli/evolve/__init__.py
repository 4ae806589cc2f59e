"""`evograft evolve`."""
