"""The default search on tasks, and its eight policy slots."""
