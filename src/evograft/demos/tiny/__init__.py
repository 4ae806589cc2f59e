"""Demos of the learners, on networks of two layers that are built and taught on the spot."""
