"""From the arguments of `evolve_program` to a run."""
