"""Seeded, stratified splits in which the images of one group stay together."""

import numpy as np

from finetune.data.randomness import uniform


def held_out(groups: np.ndarray, strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask of about `fraction` of each stratum. Every stratum keeps at least one group to train on."""
    group_of, ranked = _ranked_groups(groups, strata, seed)
    sizes = np.bincount(group_of)
    chosen = np.zeros(len(sizes), dtype=bool)
    owed = 0.0  # carried from stratum to stratum, so that rounding in small ones does not add up
    for members in ranked:
        owed += fraction * sizes[members].sum()
        for group in members[:-1]:
            if sizes[group] <= 2 * owed:
                chosen[group] = True
                owed -= sizes[group]
        owed = min(owed, 1.0)
    if not chosen.any():  # every group is large, as with a few patients: the smallest that can be spared must do
        spare = np.concatenate([members[:-1] for members in ranked])
        chosen[spare[np.argsort(sizes[spare], kind="stable")[:1]]] = fraction * len(groups) >= 1
    for stratum in np.setdiff1d(strata, strata[~chosen[group_of]]):  # a group may hold images of several strata
        if chosen[own := group_of[strata == stratum]].all():
            chosen[own.min()] = False
    return chosen[group_of]


def folds(groups: np.ndarray, strata: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The cross-validation fold of each image."""
    group_of, ranked = _ranked_groups(groups, strata, seed)
    order = np.concatenate(ranked)
    fold_of = np.empty(len(order), dtype=np.int64)
    fold_of[order] = np.arange(len(order)) % count
    return fold_of[group_of]


def _ranked_groups(groups: np.ndarray, strata: np.ndarray, seed: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each image's group number, and each stratum's groups in an order that other images do not affect.

    A group belongs to the stratum that most of its images have.
    """
    ids, group_of = np.unique(groups, return_inverse=True)
    width = int(strata.max()) + 1
    pairs, counts = np.unique(group_of * width + strata, return_counts=True)
    by_count = pairs[np.lexsort((-counts, pairs // width))]
    stratum_of = by_count[np.unique(by_count // width, return_index=True)[1]] % width
    order = np.lexsort((uniform(ids, 1, seed)[:, 0], stratum_of))
    return group_of, np.split(order, np.flatnonzero(np.diff(stratum_of[order])) + 1)
