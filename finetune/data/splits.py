"""Seeded, stratified splits that keep the images of one group together.

`groups` and `strata` hold an integer for every image. A stratum is usually a class.
"""

import numpy as np

from finetune.data.randomness import stateless_uniform


def held_out(groups: np.ndarray, strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask of about `fraction` of every stratum. Every stratum keeps at least one group to train on."""
    image_groups, groups_by_stratum = _shuffle_groups(groups, strata, seed)
    group_sizes = np.bincount(image_groups)
    is_held_out = _fill_quotas(groups_by_stratum, group_sizes, fraction)

    wanted_count = fraction * len(groups)
    if not is_held_out.any() and wanted_count >= 1:
        # Every group is too large, as with a few patients. Hold out the smallest one that can be spared.
        all_but_last = [members[:-1] for members in groups_by_stratum]
        spare_groups = np.concatenate(all_but_last)
        if len(spare_groups):
            spare_sizes = group_sizes[spare_groups]
            smallest = spare_groups[spare_sizes.argmin()]
            is_held_out[smallest] = True

    return _leave_each_stratum_a_group(is_held_out, image_groups, strata)


def held_out_as_before(
    groups: np.ndarray, strata: np.ndarray, fraction: float, seed: int, earlier_votes: np.ndarray
) -> np.ndarray:
    """Like `held_out`, but a group stays where most of its images were in an earlier split.

    `earlier_votes` is 1 for an image that was held out, -1 for one that was trained on, and 0 for a new one.
    """
    group_ids, image_groups = np.unique(groups, return_inverse=True)
    is_held_out = np.bincount(image_groups, earlier_votes) > 0
    is_new = np.bincount(image_groups, earlier_votes != 0) == 0
    # Each new group draws its own lot, so that adding more images later does not move it.
    is_held_out[is_new] = stateless_uniform(group_ids, 1, seed)[is_new, 0] < fraction
    return _leave_each_stratum_a_group(is_held_out, image_groups, strata)


def _leave_each_stratum_a_group(is_held_out: np.ndarray, image_groups: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Turn a mask of groups into one of images. A stratum that would lose all its images gets one group back."""
    is_training_image = ~is_held_out[image_groups]
    training_strata = strata[is_training_image]
    for stratum in np.setdiff1d(strata, training_strata):
        own_groups = image_groups[strata == stratum]
        if is_held_out[own_groups].all():
            is_held_out[own_groups.min()] = False
    return is_held_out[image_groups]


def count_images_of_lone_classes(labels: np.ndarray, groups: np.ndarray) -> int:
    """Count the images whose class is a single group. Out of fold, a probe that scores them has never seen it."""
    group_numbers = np.unique(groups, return_inverse=True)[1]
    label_of_each_pair, _ = np.unique(np.stack([labels, group_numbers]), axis=1)
    group_counts = np.bincount(label_of_each_pair)
    return int(np.count_nonzero(group_counts[labels] == 1))


def folds(groups: np.ndarray, strata: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Assign every image to one of `count` cross-validation folds."""
    image_groups, groups_by_stratum = _shuffle_groups(groups, strata, seed)
    order = np.concatenate(groups_by_stratum)
    group_count = len(order)
    group_folds = np.empty(group_count, dtype=np.int64)
    group_folds[order] = np.arange(group_count) % count
    return group_folds[image_groups]


def _fill_quotas(
    groups_by_stratum: list[np.ndarray],
    group_sizes: np.ndarray,
    fraction: float,
) -> np.ndarray:
    """Return a mask of groups that make up about `fraction` of every stratum. A stratum's last group is never taken."""
    is_held_out = np.zeros(len(group_sizes), dtype=bool)
    # The remainder is carried from one stratum to the next, so that the rounding in small ones does not add up.
    quota = 0.0
    for members in groups_by_stratum:
        stratum_size = group_sizes[members].sum()
        quota += fraction * stratum_size
        for group in members[:-1]:
            size = group_sizes[group]
            # A group is taken if that brings the count no further from the quota than leaving it would.
            if size <= 2 * quota:
                is_held_out[group] = True
                quota -= size
        quota = min(quota, 1.0)
    return is_held_out


def _shuffle_groups(
    groups: np.ndarray,
    strata: np.ndarray,
    seed: int,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Number the groups from 0. Return every image's group number, and every stratum's groups in a random order.

    The order of two groups depends only on their ids and the seed, so adding images changes a split very little.
    """
    group_ids, image_groups = np.unique(groups, return_inverse=True)
    group_strata = _find_majority_strata(image_groups, strata)
    sort_keys = stateless_uniform(group_ids, 1, seed)[:, 0]
    order = np.lexsort((sort_keys, group_strata))
    sorted_strata = group_strata[order]
    stratum_starts = np.flatnonzero(np.diff(sorted_strata)) + 1
    return image_groups, np.split(order, stratum_starts)


def _find_majority_strata(image_groups: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return, for every group, the stratum that most of its images belong to."""
    stratum_count = int(strata.max()) + 1
    # A pair of a group and a stratum is encoded as one integer, so that `np.unique` can count the pairs.
    image_codes = image_groups * stratum_count + strata
    pair_codes, pair_counts = np.unique(image_codes, return_counts=True)
    pair_groups, pair_strata = np.divmod(pair_codes, stratum_count)
    commonest_first = np.lexsort((-pair_counts, pair_groups))
    pair_groups = pair_groups[commonest_first]
    pair_strata = pair_strata[commonest_first]
    _, first_of_group = np.unique(pair_groups, return_index=True)
    return pair_strata[first_of_group]
