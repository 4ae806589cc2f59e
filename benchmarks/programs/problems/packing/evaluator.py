"""Continuous and geometric: moving one circle changes the room of its neighbours."""

from runpy import run_path

import numpy as np

ROUNDING = 1e-12


def evaluate(path):
    centres, radii = run_path(path)["pack"]()
    walls = np.minimum(centres, 1 - centres).min(axis=1)
    room = np.linalg.norm(centres[:, None] - centres, axis=2) - radii - radii[:, None]
    np.fill_diagonal(room, 0)
    if min(room.min(), (walls - radii).min(), radii.min()) < -ROUNDING:
        raise ValueError("The circles overlap or leave the square.")
    return {"combined_score": float(radii.sum()), "smallest_radius": float(radii.min())}
