"""Scores a repository by its own tests and benchmark, with no evaluator to write."""
