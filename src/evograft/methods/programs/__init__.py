"""The methods that evolve programs, each in one file with its archive and prompts."""
