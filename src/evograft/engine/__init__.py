"""Runs a search: the scheduler, the gateway, the budget, the final evaluation and the result."""
