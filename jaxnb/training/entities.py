"""Distinguish linked entities, which are held out together, from categories that recur in new rows.

Record linkage finds both: the records of one customer, but also the rows of a well-separated class,
or those of one store whose coordinates are columns. Holding out such a category entirely would hide
a real effect from the model.
"""

import numpy as np
from jaxtyping import Int

from jaxnb.training.duplicates import count_group_labels
from jaxnb.training.linkage import Linkage

MAX_CLASS_FRACTION = 1 / 3  # A group with a larger fraction of a class is a mode of that class.
# Up to MAX_CATEGORIES groups of MIN_CATEGORY_ROWS or more rows may be categories, if they contain
# MIN_COVERAGE of the rows.
MAX_CATEGORIES, MIN_CATEGORY_ROWS, MIN_COVERAGE = 99, 20, 0.75
MIN_ENTITY_ASSOCIATION = 0.5


def select_entities(
    linkage: Linkage, y: Int[np.ndarray, " rows"]
) -> Int[np.ndarray, " rows"] | None:
    """Return each row's group, after dissolving the groups that are categories; None if all are.

    A few large groups are entities only if their rows are near duplicates and mostly share a label.
    """
    _, groups, group_size = np.unique(linkage.groups, return_inverse=True, return_counts=True)
    n_groups, class_size = len(group_size), np.bincount(y)
    pair_group, pair_label, pair_size = count_group_labels(groups, y)

    # Goodman and Kruskal's τ: the fraction of the labels' Gini impurity that the groups explain.
    impurity = len(y) - (class_size**2).sum() / len(y)
    within_impurity = len(y) - (pair_size**2 / group_size[pair_group]).sum()
    shares_labels = within_impurity <= (1 - MIN_ENTITY_ASSOCIATION) * impurity
    large_sizes = group_size[group_size >= MIN_CATEGORY_ROWS]
    has_coverage = large_sizes.sum() >= MIN_COVERAGE * len(y)
    has_few_groups = len(large_sizes) <= MAX_CATEGORIES and has_coverage
    if has_few_groups and not (linkage.has_near_duplicates and shares_labels):
        return None

    is_majority = 2 * pair_size > group_size[pair_group]
    is_mode = is_majority & (pair_size > MAX_CLASS_FRACTION * class_size[pair_label])
    is_linked = group_size[groups] > 1
    is_entity = is_linked & ~np.isin(groups, pair_group[is_mode])
    if 2 * is_entity.sum() <= is_linked.sum():  # The other groups are fragments of classes.
        return None
    return np.where(is_entity, groups, n_groups + np.arange(len(y)))
