"""Program evolution beside openevolve, with one simulated coder for every system."""
