"""`evograft init` and `evograft doctor`."""
