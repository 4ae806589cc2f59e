"""From the arguments of `evolve` to a run."""
