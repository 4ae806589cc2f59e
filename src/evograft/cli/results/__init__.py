"""The commands that read a run's folder."""
