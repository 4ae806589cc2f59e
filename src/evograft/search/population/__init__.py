"""The search that keeps many programs, and the archives that choose among them."""
