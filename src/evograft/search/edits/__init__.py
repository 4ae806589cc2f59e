"""The default search on tasks, which keeps an edit only if randomised trials show that it helps.

Start with `search.py`. `docs/reference/measurement.md` explains the method. The field names of the
dataclasses in this package are the keys of the saved state, so they cannot be renamed.
"""
