"""A run under way: its progress, and detaching, advising, cancelling and resuming it."""
