"""A rule for which job one machine does next, so that little weighted time is lost to lateness."""

import numpy as np


def priority(work, weight, slack, setup, left):
    """Arrays with an entry for each job. `left` is the share of the jobs that are still to do."""
    # EVOLVE-BLOCK-START
    cost = work  # formula in: work, weight, slack, setup, left
    urgency = left  # formula in: work, weight, slack, setup, left
    rank = urgency - cost  # formula in: cost, urgency, work, weight, slack, setup
    # EVOLVE-BLOCK-END
    return np.nan_to_num(rank)
