"""The scheduler, the door, budgets and the sealed measurement."""
