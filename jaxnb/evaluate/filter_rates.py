"""Measure how often the filters of `Filtered` learners drop each training row."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Bool, Float, Key

from jaxnb.backend.namespace import use_backend
from jaxnb.core.config import Config, Family
from jaxnb.core.data import Data
from jaxnb.core.learner import Learner
from jaxnb.core.wrapper import replace_predictor
from jaxnb.learners.filtered import Filtered
from jaxnb.runtime.backend_selection import select_fit_backend
from jaxnb.training.arguments import Examples
from jaxnb.training.encoding import build_row_layout
from jaxnb.training.observations import resolve_observations
from jaxnb.training.out_of_bag import find_out_of_bag_rows
from jaxnb.training.pipeline import fit_examples


@dataclass(frozen=True)
class RetainedRowRecorder(Learner):
    """Replaces the predictor after a filter. Its fitted state is the mask of retained rows."""

    resamples: bool = False  # type: ignore[misc]

    supports_numpy: ClassVar[bool] = True

    @property
    def broadcasts(self) -> bool:
        return True

    def fit(
        self, key: Array, shared: Any, data: Data, y: Array, weight: Array, columns: Array
    ) -> Bool[Array, " rows"]:
        return weight > 0


def compute_dropped_fractions(
    key: Key[Array, ""], examples: Examples, cfg: Config
) -> Float[np.ndarray, " rows"]:
    """Return the fraction of each row's bags that dropped the row; NaN for a row in no bag."""
    filtered_indices = [
        index for index, family in enumerate(cfg.families) if isinstance(family.learner, Filtered)
    ]
    if not filtered_indices:
        raise ValueError("cfg has no filter, so it drops no rows. Pass cfg=jaxnb.bnbdt().")
    families = tuple(map(install_recorder, cfg.families))
    recording_cfg = replace(cfg, families=families, calibration=None)
    examples = resolve_observations(examples, recording_cfg.needs_independent_rows)
    # The recorded masks are in the fit's row layout, which depends on the backend.
    with use_backend(select_fit_backend(families, examples.schema, len(examples.y))):
        fitted = fit_examples(key, examples, recording_cfg, keep_bags=True)
        rows = build_row_layout(examples)
    sampled_counts = sum((~fitted.out_of_bag[index]).sum(1) for index in filtered_indices)
    retained_masks = (fitted.params.model.ensembles[index].members for index in filtered_indices)
    retained_counts = sum(
        (~find_out_of_bag_rows(mask, rows, examples.weight)).sum(1) for mask in retained_masks
    )
    fractions = np.divide(
        sampled_counts - retained_counts, np.where(sampled_counts > 0, sampled_counts, np.nan)
    )
    return np.asarray(examples.average_by_source(fractions))


def install_recorder(family: Family) -> Family:
    """Replace the predictor of a filtered `family` by a `RetainedRowRecorder`."""
    if not isinstance(family.learner, Filtered):
        return family
    recorder = RetainedRowRecorder(family.learner.resamples)
    return replace(family, learner=replace_predictor(family.learner, recorder))
