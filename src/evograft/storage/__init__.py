"""Stores a run in its folder: the SQLite journal, and the git repository that mirrors it."""
