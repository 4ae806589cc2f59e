"""Files that run only in the sandbox."""
