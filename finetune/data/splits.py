"""Seeded, stratified splits in which the images of one group stay together."""

import numpy as np

from finetune.data.randomness import uniform


def held_out(groups: np.ndarray, labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask of about `fraction` of each class. Every class keeps at least one group to train on."""
    group_of, ranked = _ranked_groups(groups, labels, seed)
    sizes = np.bincount(group_of)
    chosen = np.zeros(len(sizes), dtype=bool)
    owed = 0.0  # carried from class to class, so that rounding in small classes does not add up
    for members in ranked:
        owed += fraction * sizes[members].sum()
        for group in members[:-1]:
            if sizes[group] <= 2 * owed:
                chosen[group] = True
                owed -= sizes[group]
        owed = min(owed, 1.0)
    return chosen[group_of]


def folds(groups: np.ndarray, labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The cross-validation fold of each image."""
    group_of, ranked = _ranked_groups(groups, labels, seed)
    order = np.concatenate(ranked)
    fold_of = np.empty(len(order), dtype=np.int64)
    fold_of[order] = np.arange(len(order)) % count
    return fold_of[group_of]


def _ranked_groups(groups: np.ndarray, labels: np.ndarray, seed: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each image's group number, and each class's groups in an order that other images do not affect."""
    ids, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((uniform(ids, 1, seed)[:, 0], labels[first]))
    return group_of, np.split(order, np.flatnonzero(np.diff(labels[first][order])) + 1)
