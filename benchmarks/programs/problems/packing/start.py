"""Ten circles in the unit square, with radii that sum to as much as possible."""

import numpy as np

# EVOLVE-BLOCK-START
c0 = (0.281, 0.708)
c1 = (0.658, 0.353)
c2 = (0.497, 0.470)
c3 = (0.591, 0.673)
c4 = (0.256, 0.217)
c5 = (0.701, 0.460)
c6 = (0.657, 0.201)
c7 = (0.467, 0.633)
c8 = (0.337, 0.767)
c9 = (0.741, 0.218)
# EVOLVE-BLOCK-END


def pack():
    """The centres, and radii that share each gap and then take up what is left."""
    centres = np.clip([c0, c1, c2, c3, c4, c5, c6, c7, c8, c9], 0, 1)
    walls = np.minimum(centres, 1 - centres).min(axis=1)
    gaps = np.linalg.norm(centres[:, None] - centres, axis=2)
    np.fill_diagonal(gaps, np.inf)
    radii = np.minimum(walls, gaps.min(axis=1) / 2)
    for i in range(len(radii)):
        radii[i] = min(walls[i], (gaps[i] - radii).min())
    return centres, radii
