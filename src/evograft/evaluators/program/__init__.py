"""A user's own evaluator of programs, run in the sandbox."""
