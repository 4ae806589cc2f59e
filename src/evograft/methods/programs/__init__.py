"""The published systems that evolve programs."""
