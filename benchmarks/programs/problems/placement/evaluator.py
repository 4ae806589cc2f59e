"""Discrete, with choices that interact: a service's best host depends on where the others are."""

from collections import Counter
from itertools import combinations
from random import Random
from runpy import run_path

_random = Random(0)
LOAD = {f"s{i:02}": 0.5 + _random.random() for i in range(28)}
TRAFFIC = {pair: _random.random() for pair in combinations(LOAD, 2) if _random.random() < 0.2}
CAPACITY = 1.1 * sum(LOAD.values()) / 4


def evaluate(path):
    host = run_path(path)["place"]()
    local = sum(flow for (a, b), flow in TRAFFIC.items() if host[a] == host[b])
    local /= sum(TRAFFIC.values())
    loads = Counter()
    for service, load in LOAD.items():
        loads[host[service]] += load
    crowding = sum(max(load / CAPACITY - 1, 0) ** 2 for load in loads.values())
    return {"combined_score": local / (1 + crowding), "local": local, "crowding": crowding}
