"""Shapley values of any model's posterior, by permutation sampling.

The values of a background row are replaced by those of the explained row, one at a time in the
order of a permutation. Each change in the posterior is the marginal contribution of that column
(Štrumbelj and Kononenko, 2014). Three variance reductions lower the number of permutations needed:

- Each background row has separate permutations, so their errors average out. One permutation for
  the entire background would cost as much, and have about ten times the variance.
- Antithetic sampling: each permutation is also evaluated in reverse, which is exact for all
  interactions of two columns.
- The permutations derive from orthogonal directions, so they differ more than independent ones
  would (Mitchell et al., 2022).
"""

import numpy as np
from jaxtyping import Float

from jaxnb.backend.arrays import Matrix, get_float_dtype
from jaxnb.backend.namespace import use_backend
from jaxnb.backend.threads import run_jobs
from jaxnb.evaluate.decomposition import Decomposition, enforce_additivity
from jaxnb.inspection.masking import (
    Substitutions,
    count_values_per_row,
    find_substitutions,
    make_chunks,
    select_representative_rows,
)
from jaxnb.model.params import Params
from jaxnb.runtime.backend_selection import select_scoring_backend
from jaxnb.runtime.scoring import score_outputs

VALUES_PER_JOB = 2**17


def estimate_shapley_values(
    generator: np.random.Generator,
    params: Params,
    matrix: Matrix,
    background: Matrix,
    n_permutations: int,
) -> Decomposition:
    """All rows use the same permutations, so the result of a row does not depend on its batch."""
    posterior, background_posterior = (
        np.asarray(score_outputs(params, rows), float) for rows in (matrix, background)
    )
    (n_rows, n_columns), n_classes = matrix.shape, posterior.shape[1]
    sample = select_representative_rows(background_posterior, n_permutations, generator.random())
    background_rows = sample.repeat(-(-n_permutations // len(sample)))
    priority = sample_orthogonal_directions(generator, len(background_rows), n_columns)
    baseline = np.tile(background_posterior.mean(0), (n_rows, 1)).astype(get_float_dtype())
    contributions = np.zeros((n_rows, n_columns, n_classes), baseline.dtype)

    def explain_rows(chunk: slice) -> None:
        rows = np.arange(chunk.start, chunk.stop)
        explained_indices = rows.repeat(len(background_rows))
        background_indices = np.tile(background_rows, len(rows))
        substitutions = find_substitutions(
            background[background_indices], matrix[explained_indices], params, priority
        )
        total = np.zeros((len(rows), n_columns, n_classes))
        marginals = compute_marginal_contributions(
            params,
            substitutions,
            posterior[explained_indices] - background_posterior[background_indices],
        )
        np.add.at(
            total, (substitutions.pair // len(background_rows), substitutions.column), marginals
        )
        # Correct for the difference between the mean posteriors of the sample and the background.
        baseline[chunk], contributions[chunk] = enforce_additivity(
            baseline[chunk], total / len(background_rows), posterior[chunk]
        )

    values_per_row = max(count_values_per_row(matrix), count_values_per_row(background))
    jobs = make_chunks(n_rows, VALUES_PER_JOB // (len(background_rows) * values_per_row))
    # The batches run sequentially, because scoring is already multithreaded.
    with use_backend(select_scoring_backend(params, 2 * n_rows * len(priority) * values_per_row)):
        run_jobs(explain_rows, jobs, parallel=False, unit="batch")
    return Decomposition(baseline, contributions)


def compute_marginal_contributions(
    params: Params, substitutions: Substitutions, total_change: Float[np.ndarray, "pairs classes"]
) -> Float[np.ndarray, "substitutions classes"]:
    """The marginal contribution of each substitution, averaged over a permutation and its reverse.

    The contributions of a pair sum to its `total_change`.
    """
    pair_size, is_inner = substitutions.counts_by_pair[substitutions.pair], substitutions.rank > 0
    pair, rank = substitutions.pair[is_inner], substitutions.rank[is_inner]
    start, stop = np.r_[np.zeros_like(rank), rank], np.r_[rank, pair_size[is_inner]]
    forward, reverse = np.split(
        substitutions.score_masked_samples(params, np.tile(pair, 2), start, stop), 2
    )
    # The forward minus the reverse posterior, before and after each substitution. At the two ends
    # of a permutation, the difference is -`total_change` and `total_change`, without scoring.
    before = -total_change[substitutions.pair]
    before[is_inner] = forward - reverse
    is_last = (substitutions.rank == pair_size - 1)[:, None]
    after = np.where(is_last, total_change[substitutions.pair], np.roll(before, -1, axis=0))
    return (after - before) / 2


def sample_orthogonal_directions(
    generator: np.random.Generator, n_directions: int, n_columns: int
) -> Float[np.ndarray, "directions columns"]:
    """Sample vectors whose argsort is a uniform random permutation, up to reversal."""
    basis_size = min(max(n_columns - 1, 1), n_directions)
    normal = generator.normal(size=(-(-n_directions // basis_size), n_columns, basis_size))
    bases, _ = np.linalg.qr(normal - normal.mean(1, keepdims=True))
    return bases.transpose(0, 2, 1).reshape(-1, n_columns)[:n_directions]
