"""Linear discriminant analysis on the embedded columns and random ReLU (hinge) features."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jaxtyping import Array, Bool, Float, Int, Key

from jaxnb.backend.arrays import (
    AnyArray,
    compute_observed_mask,
    compute_safe_log,
    divide_safely,
    fill_missing,
)
from jaxnb.backend.contraction import einsum
from jaxnb.backend.linalg import solve_positive_definite
from jaxnb.backend.namespace import xp
from jaxnb.backend.rng import derive_key, generate_uniform
from jaxnb.core.data import Block, Data
from jaxnb.core.learner import Learner, estimate_smoothed_prior
from jaxnb.learners.blend.embedding import (
    MAX_COORDINATES,
    Embedding,
    View,
    compute_between_class_scatter,
    fit_embedding,
    sample_points,
)

N_HINGES = 128
MAX_ROWS = 32_768  # The maximum number of rows from which the covariance is estimated.
HINGE_SCALE, HINGE_OFFSET = 0.4, 0.2  # The standard deviations of a hinge's projection and offset.
# The ridge added to the scatter matrix's diagonal is RIDGE_ROWS + RIDGE_FRACTION · total weight.
RIDGE_ROWS, RIDGE_FRACTION = 6.0, 1e-3
# A gap d to the best class's log density is compressed to T · log(1 + d / T), with T = TAIL_SCALE.
TAIL_SCALE = 5.0


class Hinges(NamedTuple):
    """Random features max(0, (scale · z) · direction + offset)."""

    scale: Float[AnyArray, " selected"]
    directions: Float[AnyArray, "selected hinges"]
    offsets: Float[AnyArray, " hinges"]

    def expand_features(self, z: Float[AnyArray, "rows selected"]) -> Float[Array, "rows features"]:
        z = z * self.scale[None]
        activations = xp.maximum(einsum("rd,dh->rh", z, self.directions) + self.offsets[None], 0)
        return xp.concatenate([z, activations], axis=1)


class RotatedMember(NamedTuple):
    prior: Float[Array, " classes"]
    view: View
    hinges: Hinges
    coefficients: Float[Array, "features classes"]
    offset: Float[Array, " classes"]


@dataclass(frozen=True)
class Rotated(Learner[Embedding, RotatedMember]):
    """Linear discriminant analysis: each class is a Gaussian with the pooled covariance.

    This equals Gaussian naive Bayes after whitening by that covariance. The features are the
    embedded columns z and random hinges max(0, a·z + b), which make the decision boundary
    nonlinear.
    """

    vectorised: ClassVar[bool] = False
    compares: ClassVar[bool] = True
    supports_numpy: ClassVar[bool] = True
    uses_missing: ClassVar[bool] = True
    differentiable: ClassVar[bool] = False

    def estimate_size(self, blocks: tuple[Block, ...], n_members: int) -> int:
        return n_members * (MAX_COORDINATES + N_HINGES) + MAX_ROWS

    def prepare(self, data: Data, y: AnyArray, weight: AnyArray, n_classes: int) -> Embedding:
        return fit_embedding(data)

    def fit(
        self,
        key: Key[Array, ""],
        shared: Embedding,
        data: Data,
        y: Int[Array, " rows"],
        weight: Float[Array, " rows"],
        columns: Bool[Array, " columns"],
    ) -> RotatedMember:
        prior = estimate_smoothed_prior(data.rows, weight)
        view, points = sample_points(key, shared, data, y, weight, columns, MAX_ROWS)
        counts = points.split_weights_by_class(len(prior))
        size, total = counts.sum(1, keepdims=True), points.weight.sum()

        class_scatter = compute_between_class_scatter(einsum("kr,rd->kd", counts, points.z), size)
        scale = xp.where(
            view.get_columns(shared, columns)[1], (class_scatter + len(prior)) ** 0.25, 0
        )
        hinges = draw_hinges(derive_key(key, 1), scale)
        features = hinges.expand_features(points.z)

        sums = einsum("kr,rf->kf", counts, features)
        overall = divide_safely(sums.sum(0, keepdims=True), total)
        mean = xp.where(size > 0, divide_safely(sums, size), overall)
        deviation = (features - mean[points.y]) * xp.sqrt(points.weight)[:, None]
        ridge = (RIDGE_ROWS + RIDGE_FRACTION * total) * xp.eye(mean.shape[1], dtype=mean.dtype)
        scatter = einsum("rf,rg->fg", deviation, deviation) + ridge
        # coefficients_k = Σ⁻¹ (μ_k - μ), and offset_k = -½ (μ_k + μ) · coefficients_k.
        coefficients = total * solve_positive_definite(scatter, (mean - overall).T)
        offset = -0.5 * ((mean + overall).T * coefficients).sum(0)
        return RotatedMember(prior, view, hinges, coefficients, offset)

    def log_scores(
        self, shared: Embedding, member: RotatedMember, data: Data
    ) -> Float[Array, "rows classes"]:
        """Missing values are mean-imputed, and the evidence is scaled by the observed fraction."""
        z = member.view(shared(data))
        features = member.hinges.expand_features(fill_missing(z, 0, data.complete))
        evidence = einsum("rf,fk->rk", features, member.coefficients) + member.offset[None]
        evidence = -TAIL_SCALE * xp.log1p((evidence.max(1, keepdims=True) - evidence) / TAIL_SCALE)
        if not data.complete:
            importance = member.hinges.scale[None] ** 2
            evidence *= divide_safely(
                (compute_observed_mask(z, False) * importance).sum(1, keepdims=True),
                importance.sum(),
            )
        return evidence + compute_safe_log(member.prior)[None]


def draw_hinges(key: Key[Array, ""], scale: Float[AnyArray, " selected"]) -> Hinges:
    """Draw random hinges. `scale` is each coordinate's relative importance."""
    n_used = xp.maximum((scale > 0).sum(dtype=scale.dtype), 1)
    scale = divide_safely(scale, xp.sqrt((scale**2).sum() / n_used))
    noise = 12**0.5 * (generate_uniform(key, (len(scale) + 1, N_HINGES), scale.dtype) - 0.5)
    return Hinges(scale, HINGE_SCALE / xp.sqrt(n_used) * noise[1:], HINGE_OFFSET * noise[0])
