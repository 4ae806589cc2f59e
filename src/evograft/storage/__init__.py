"""A run's folder: the journal, which is the record, and the git repository that mirrors it."""
