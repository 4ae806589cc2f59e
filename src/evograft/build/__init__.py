"""Assembles a run from its config."""
