"""Checks for the parts that you write yourself. They need pytest."""

from evograft.testing.executors import ExecutorContract

__all__ = ["ExecutorContract"]
