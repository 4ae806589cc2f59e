"""Place 26 circles in the unit square, none overlapping, with the largest sum of radii."""

import json


# EVOLVE-BLOCK-START
def pack():
    """Return 26 circles, each as (x, y, radius)."""
    radius = 1 / 12 - 1e-12  # the check is exact, so leave room for rounding
    return [((i % 6 + 0.5) / 6, (i // 6 + 0.5) / 5, radius) for i in range(26)]


# EVOLVE-BLOCK-END

if __name__ == "__main__":
    print(json.dumps(pack()))
