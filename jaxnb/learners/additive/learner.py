"""A generalized additive model with pairwise interactions (GA²M), fitted by empirical Bayes.

Model. Each column is discretized into bins (`grid`). A term is a lookup table with one score per
bin and logit. Two classes have one logit; more classes have one each. A numeric target has one,
which is its mean or the logarithm of its mean (`numeric_losses`). For a row x,

    logit(x) = bias + Σ_j f_j[bin_j(x)] + Σ_(i, j) f_ij[interaction_bin_i(x), interaction_bin_j(x)]

Naive Bayes has the same form without the interactions, but estimates each f_j separately. Here all
terms are fitted jointly to one loss, so correlated columns are not counted twice. The scores
are linear in three sets of coefficients (`terms`):

    f_j[b] = β_jb + Σ_d θ_jd · φ_jd(b)
    f_ij[a, b] = Σ_rs γ_ijrs · c_ir(a) · c_js(b)

β has one coefficient per bin. The basis functions φ (`bases`), which only numeric columns have, are
linear functions and cosines; they let neighboring bins share information. The contrasts c are
centered basis functions over a column's interaction bins, which are coarser than its bins.

Priors. Each coefficient has a zero-mean normal prior, that is, an L2 penalty. Each column has one
prior variance per kind of coefficient, and each interaction has one. The variances are estimated
from the marginal likelihood (`priors`), which replaces tuning on a validation set.

Algorithm. `fitting` starts from the intercept-only model and runs a fixed number of rounds:

1. In some rounds, add the interactions with the largest Bayes factors on the current residuals
   (`interactions`, `bayes_factors`), and project the constrained terms (`monotone`).
2. Move the coefficients toward the posterior mode by conjugate gradients (`solver`).
3. Update the prior variances (`priors`), corrected for weighted and grouped rows (`dispersion`).

The coefficients are then multiplied by the posterior probability that the data contain any signal,
and converted to lookup tables (`tabulation`). Finally, `purification` moves each interaction's main
effects into the terms of its columns.

The `controls` can then shorten the scorecard: `pruning` drops and coarsens interactions, and
`compaction` also selects columns and merges their bins, within a budget.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from jaxnb.backend.arrays import AnyArray, get_namespace
from jaxnb.backend.indexing import gather_rows
from jaxnb.backend.namespace import is_numpy_backend, xp
from jaxnb.backend.threads import map_row_blocks
from jaxnb.core.data import Block, Data
from jaxnb.core.learner import Learner, estimate_smoothed_prior
from jaxnb.core.settings import read_integer
from jaxnb.learners.additive.bases import N_COSINE_BASES, N_LINEAR_BASES
from jaxnb.learners.additive.compaction import compact_member
from jaxnb.learners.additive.controls import Controls, check_budget, resolve_controls
from jaxnb.learners.additive.fitting import fit_additive_member
from jaxnb.learners.additive.grid import N_INTERACTION_BINS, Grid, fit_grid
from jaxnb.learners.additive.interactions import get_interaction_capacity
from jaxnb.learners.additive.losses import LogLoss, Loss, compute_prior_logits
from jaxnb.learners.additive.numeric_bins import BINS_PER_COLUMN
from jaxnb.learners.additive.numeric_losses import NUMERIC_LOSSES, NumericLoss
from jaxnb.learners.additive.pruning import prune_interactions
from jaxnb.learners.additive.purification import purify_member
from jaxnb.learners.additive.tabulation import AdditiveMember, expand_logits, rescale_member

LOSS_NAMES = ("log_loss", *NUMERIC_LOSSES)
NO_CONTROLS = Controls()
WORKING_COPIES = 12  # The peak number of arrays with one entry per bin that a fit allocates.


@dataclass(frozen=True)
class Additive(Learner[Grid, AdditiveMember]):
    """logit = bias + Σ score[bin of a column] + Σ score[bins of a pair of columns].

    The scores have normal priors, whose variances are estimated for each term from the marginal
    likelihood. There is therefore no learning rate, validation set or early stopping.

    Attributes:
        searches: The number of interaction searches; 0 disables interactions.
        monotone: (column, +1 or -1) pairs. The probability of the second class increases (+1) or
            decreases (-1) with the column. A constrained column is excluded from interactions.
        prior: The class priors. By default, the class proportions of the training rows.
        loss: "log_loss" for classes; "squared_error", "poisson" or "gamma" for a numeric target.
        controls: The limits on the bins and interactions, which `jaxnb.additive` sets.
    """

    searches: int = 2
    monotone: tuple[tuple[Any, int], ...] = ()
    prior: Any = None
    loss: str = "log_loss"
    controls: Controls = NO_CONTROLS

    data_fields: ClassVar = ("prior",)
    vectorised: ClassVar[bool] = False
    is_long_to_compile: ClassVar[bool] = True
    compares: ClassVar[bool] = True
    supports_numpy: ClassVar[bool] = True
    differentiable: ClassVar[bool] = False
    uses_missing: ClassVar[bool] = True
    estimates_uncertainty: ClassVar[bool] = True
    cross_fits: ClassVar[bool] = True

    def __post_init__(self) -> None:
        read_integer("searches", self.searches, minimum=0)
        if not isinstance(self.loss, str) or self.loss not in LOSS_NAMES:
            raise ValueError(f"loss is {self.loss!r}. Pass one of {LOSS_NAMES}.")
        if self.numeric_loss and self.prior is not None:
            raise ValueError(f"prior is set, but loss={self.loss!r} has no classes. Omit prior.")
        for column, sign in self.monotone:
            if isinstance(sign, bool) or sign not in (1, -1):
                raise ValueError(f"monotone[{column!r}] is {sign!r}. Pass +1 or -1.")

    @property
    def accepts_offset(self) -> bool:
        return True

    @property
    def given_prior(self) -> Any:
        return self.prior

    @property
    def numeric_loss(self) -> str | None:
        return self.loss if self.loss in NUMERIC_LOSSES else None

    def for_table(self, schema: Any, n_rows: int) -> "Additive":
        if self.numeric_loss and not schema.is_numeric_target:
            raise ValueError(
                f"loss is {self.loss!r}, but the learner that wraps this one needs classes. "
                "Use additive(loss=...) by itself."
            )
        if self.monotone and schema.n_logits != 1:
            raise ValueError(
                f"monotone requires two classes, but y has {len(schema.labels)}. "
                "Remove monotone, or pass a binary y."
            )
        signs: dict[int, int] = {}
        for name, sign in self.monotone:
            column = schema.find_column(name)
            categories = schema.categories_by_column.get(column)
            if categories and not categories.ordered:
                if categories.non_missing_levels in ((False,), (True,)):
                    continue  # A constant boolean column has no order to constrain.
                if categories.non_missing_levels != (False, True):
                    raise ValueError(
                        f"monotone names column {name!r}, whose categories have no order. "
                        "Convert the column to a numeric, boolean or ordered categorical dtype."
                    )
            if signs.setdefault(column, int(sign)) != sign:
                raise ValueError(
                    f"monotone has both +1 and -1 for column {name!r}. Specify one sign."
                )
        controls = resolve_controls(self.controls, schema, signs)
        return replace(self, monotone=tuple(sorted(signs.items())), controls=controls)

    def estimate_size(self, blocks: tuple[Block, ...], n_members: int) -> int:
        n_bins = sum(
            len(block.columns) * (block.depth if block.is_unordered else BINS_PER_COLUMN)
            for block in blocks
        )
        return n_bins * (2 * n_members + WORKING_COPIES + N_LINEAR_BASES + N_COSINE_BASES)

    def prepare(self, data: Data, y: AnyArray, weight: AnyArray, n_classes: int) -> Grid:
        check_budget(self.controls, data)
        return fit_grid(data, self.controls)

    def fit(
        self,
        key: Key[Array, ""],
        shared: Grid,
        data: Data,
        y: Int[Array, " rows"],
        weight: Float[Array, " rows"],
        columns: Bool[Array, " columns"],
    ) -> AdditiveMember:
        """Fit one member. The fit is deterministic, so `key` is unused."""
        class_fractions = estimate_smoothed_prior(data.rows, weight)
        signs = np.zeros(len(columns), np.int32)
        for column, sign in self.monotone:
            signs[column] = sign
        rows = data.rows
        loss: Loss
        if self.numeric_loss:
            target = xp.asarray(rows.target)[:, None]
            loss, origin, scale = NUMERIC_LOSSES[self.loss].standardize(
                target, weight[:, None], rows.offset
            )
        else:
            loss = LogLoss.from_labels(y, len(class_fractions), weight[:, None], rows.offset)
        controls = self.controls
        capacity = get_interaction_capacity(controls, len(columns), len(class_fractions))
        group = None if rows.representatives is None else rows.group
        bins = xp.transpose(map_rows(data, shared.assign_bins))
        member, fit = fit_additive_member(
            shared,
            bins,
            loss,
            group,
            class_fractions,
            columns,
            signs=signs,
            capacity=capacity if self.searches else 0,
            n_searches=self.searches,
            listed_pairs=controls.pairs,
        )
        member = purify_member(shared, member, bins, rows.weight)
        if controls.limits_bins:
            member = compact_member(
                shared, controls, fit, member, bins, rows.weight, columns, signs
            )
        elif controls.prunes_pairs and len(member.pairs):
            member = prune_interactions(shared, controls, fit, member, bins, rows.weight)
        if isinstance(loss, NumericLoss):
            # Shrinkage and capped residuals bias the mean prediction, so the bias is fitted again.
            logits = map_rows(data, partial(self.compute_logits, shared, member))
            member = member._replace(bias=member.bias + loss.fit_bias_change(logits))
            return rescale_member(member, origin, scale)
        if self.prior is None:
            return member
        prior = xp.where(class_fractions > 0, xp.asarray(self.prior, class_fractions.dtype), 0)
        bias = member.bias + compute_prior_logits(prior) - compute_prior_logits(class_fractions)
        return member._replace(prior=prior / prior.sum(), bias=bias)

    def finish(self, shared: Grid, members: AdditiveMember) -> tuple[Grid, AdditiveMember]:
        # The standard errors are averaged over the members, because their differences would reveal
        # each fold's row counts.
        error = members.columns.error
        xp = get_namespace(error)
        if len(error) > 1:
            error = xp.broadcast_to(xp.asarray(error).mean(0, keepdims=True), error.shape)
        members = members._replace(columns=members.columns._replace(error=error))
        return shared._replace(bin_medians=None, bases=None, edge_digits=None), members

    def term_points(
        self, shared: Grid, member: AdditiveMember, data: Data
    ) -> Float[Array, "terms rows logits"]:
        """Each term's score for each row: first the columns, then the interactions."""
        bins = shared.assign_bins(data).T
        scores = gather_rows(member.columns.scores, bins)
        if not len(member.pairs):
            return scores
        # An ordered column's last interaction bin is that of missing values, not unseen levels.
        interaction_bins = xp.where(
            bins == shared.bin_count - 1,
            -1,
            gather_rows(shared.interaction_bins, bins),
        )
        first, second = (gather_rows(interaction_bins, side) for side in member.pairs.T)
        slot = np.arange(len(member.pairs), dtype=np.int32)[:, None]
        tables = member.interactions.scores.reshape(-1, scores.shape[2])
        is_known = (first >= 0) & (second >= 0)
        index = xp.where(
            is_known, (slot * N_INTERACTION_BINS + first) * N_INTERACTION_BINS + second, 0
        )
        interactions = xp.where(is_known[..., None], gather_rows(tables, index), 0)
        return xp.concatenate([scores, interactions])

    def compute_logits(
        self, shared: Grid, member: AdditiveMember, data: Data
    ) -> Float[AnyArray, "rows logits"]:
        return member.bias[None] + self.term_points(shared, member, data).sum(0)

    def log_scores(
        self, shared: Grid, member: AdditiveMember, data: Data
    ) -> Float[Array, "rows classes"]:
        logits = expand_logits(self.compute_logits(shared, member, data), len(member.prior))
        return xp.where(member.prior[None] > 0, logits, -xp.inf)


def map_rows(data: Data, function: Callable[[Data], AnyArray]) -> AnyArray:
    """Apply `function` to the training rows, in chunks that bound its memory use."""
    return (map_row_blocks if is_numpy_backend() else data.rows.map_chunks)(
        lambda values, exact: function(replace(data, values=values, exact=exact)),
        data.values,
        data.exact,
    )
