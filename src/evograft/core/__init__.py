"""Values, protocols, merging and statistics. Nothing here does I/O."""
