"""Closed-form attribution for additive models: each term contributes its score."""

from typing import cast

from jaxtyping import Array, Float

from jaxnb.backend.arrays import AnyArray, Matrix, get_namespace
from jaxnb.backend.namespace import vmap
from jaxnb.core.data import Data
from jaxnb.core.ensemble import Model
from jaxnb.core.learner import Tabulated
from jaxnb.core.settings import check_concrete
from jaxnb.evaluate.decomposition import Decomposition
from jaxnb.inspection.additive_terms import find_interactions
from jaxnb.learners.additive.tabulation import expand_logits
from jaxnb.model.params import Params
from jaxnb.runtime.scoring import score_matrix
from jaxnb.training.arguments import check_result_size


def decompose_by_terms(params: Params, matrix: Matrix) -> Decomposition:
    """Decompose the logits into the bias and the score of each term, averaged over the members."""
    model, n_columns = params.model, params.schema.n_columns
    check_concrete("explain, for an additive model,", params)
    pairs, (_, n_slots, _) = find_interactions(model), model.ensembles[0].members.pairs.shape
    shape = matrix.shape[0], model.n_members, n_columns + n_slots, len(model.class_size)
    check_result_size("explain", shape, "Pass fewer rows at a time.")
    baseline, scores = score_matrix(compute_member_term_scores, params, matrix)
    interactions = (
        sum(scores[:, member, n_columns + slot] for member, slot in slots)
        for slots in pairs.values()
    )
    term_scores = [
        scores[:, :, :n_columns].sum(1),
        *(cast(Array, interaction)[:, None] for interaction in interactions),
    ]
    contributions = expand_logits(
        get_namespace(scores).concatenate(term_scores, 1) / model.n_members, len(model.class_size)
    )
    return Decomposition(
        baseline, contributions, params.schema.logit_scale, (*zip(range(n_columns)), *pairs)
    )


def compute_member_term_scores(
    model: Model, data: Data
) -> tuple[Float[AnyArray, "rows classes"], Float[Array, "rows members terms logits"]]:
    (fitted,) = model.ensembles
    learner = cast(Tabulated, fitted.family.learner)
    scores = vmap(learner.term_points, (None, 0, None))(fitted.shared, fitted.members, data)
    baseline = expand_logits(fitted.members.bias.mean(0, keepdims=True), len(model.class_size))
    return baseline.repeat(len(data.values), 0), scores.transpose(2, 0, 1, 3)
