"""A search for a formula: programs grow and shrink, and many edits change nothing."""

from runpy import run_path

import numpy as np

SHOPS, JOBS, FAMILIES = 40, 24, 4
_random = np.random.RandomState(0)  # unlike a Generator's, its stream is the same in every release
WORK, WEIGHT = _random.uniform(0.2, 1.8, (2, SHOPS, JOBS))
DUE = _random.uniform(0.1, 0.9, (SHOPS, JOBS)) * JOBS
FAMILY = _random.randint(FAMILIES, size=(SHOPS, JOBS))
SETUP = 0.6  # the time to change from one family of jobs to another


def evaluate(path):
    priority = run_path(path)["priority"]
    shops, done = np.arange(SHOPS), np.zeros((SHOPS, JOBS), bool)
    now, lost, family = np.zeros(SHOPS), np.zeros(SHOPS), FAMILY[:, 0]
    for step in range(JOBS):
        setup = SETUP * (family[:, None] != FAMILY)
        slack = np.maximum(DUE - WORK - now[:, None], 0) / 4
        with np.errstate(all="ignore"):
            rank = priority(WORK, WEIGHT, slack, setup, np.full(WORK.shape, 1 - step / JOBS))
        job = shops, np.where(done, -np.inf, rank).argmax(axis=1)
        now += setup[job] + WORK[job]
        lost += WEIGHT[job] * np.maximum(now - DUE[job], 0)
        done[job], family = True, FAMILY[job]
    return {"combined_score": float(JOBS / lost.mean()), "finish": float(now.mean())}
