"""`log_joint` matches SciPy's densities."""

import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import gammaln, softmax

import jaxnb
from tests.core.cases import CFG, FOREST, N_MEMBERS, X, Y, fit_cached
from tests.support import KEY, assert_close, slow


def compute_log_densities(kind, x, query, levels):
    """SciPy's log densities [queries, columns] for one class's rows `x`, with alpha=1."""
    n, total = (~np.isnan(x)).sum(0), np.nansum(x, 0)
    match kind:
        case "gaussian":
            return stats.norm.logpdf(query, np.nanmean(x, 0), np.nanstd(x, 0))
        case "poisson":
            return stats.poisson.logpmf(query, (total + 1) / (n + 1))
        case "bernoulli":
            return stats.bernoulli.logpmf(np.sign(query), ((x > 0).sum(0) + 1) / (n + 2))
        case "nominal":
            return np.log(((x[None] == query[:, None]).sum(1) + 1) / (n + levels))
    token_counts = np.nan_to_num(query)
    log_mass = stats.multinomial.logpmf(
        token_counts, token_counts.sum(1), (total + 1) / (total + 1).sum()
    )
    coefficient = gammaln(token_counts.sum(1) + 1) - gammaln(token_counts + 1).sum(1)
    return (log_mass - coefficient)[:, None]


@pytest.mark.parametrize(
    ("kind", "scale", "offset"),
    [
        *(("gaussian", *change) for change in [(1, 0), (1e-7, 0), (1e20, 0), (1, 1.7e9)]),
        ("poisson", 1, 0),
        *(pytest.param(k, 1, 0, marks=slow) for k in ("bernoulli", "nominal", "multinomial")),
    ],
)
def test_log_joint_matches_scipy_in_original_units(kind, scale, offset, rng):
    table = X * scale + offset if kind == "gaussian" else 1.0 * rng.poisson(1 + Y[:, None], (90, 4))
    table[rng.random(table.shape) < 0.15] = np.nan
    table[0] = np.nan
    levels = np.array([len(np.unique(x[~np.isnan(x)])) for x in table.T])
    is_included = True if kind == "multinomial" else ~np.isnan(table)
    densities = [compute_log_densities(kind, table[k == Y], table, levels) for k in range(3)]
    expected = np.sum(densities, 2, where=is_included).T + np.log(np.bincount(Y) / 90)
    params = jaxnb.fit(KEY, table, Y, jaxnb.naive_bayes(likelihood=kind))
    np.testing.assert_allclose(jaxnb.log_joint(params, table), [expected], 1e-5, 1e-5)


def test_log_joint_uses_rows_and_columns_of_each_member():
    table, expected = X * [1e-7, 1, 1e20, 3] + [0, 1.7e9, 0, 0], np.empty((N_MEMBERS, 90, 3))
    for t, (rows, column_mask) in enumerate(zip(*jaxnb.draw(KEY, table, Y, CFG), strict=True)):
        for k in range(3):
            bag = np.repeat(table[:, column_mask], rows.astype(int) * (k == Y), axis=0)
            density = stats.norm.logpdf(table[:, column_mask], bag.mean(0), bag.std(0, ddof=1))
            expected[t, :, k] = density.sum(1) + np.log(len(bag) / 90)
    params = jaxnb.fit(KEY, table, Y, CFG)
    actual = jaxnb.log_joint(params, table)
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)
    assert_close(softmax(actual, axis=2), jaxnb.member_posteriors(params, table))


@slow
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e20, 0), (1, 1.7e9)])
def test_kde_log_joint_matches_scipy_in_original_units(scale, offset, rng):
    y, grid = np.arange(1000) % 2, np.linspace(-5, 6, 300) * scale + offset
    x = (rng.normal(size=1000) + y) * scale + offset
    params = jaxnb.fit(KEY, x[:, None], y, jaxnb.naive_bayes(likelihood="kde"))
    actual = 2 * np.exp(jaxnb.log_joint(params, grid[:, None])[0].astype(float)).T
    exact = [stats.gaussian_kde(x[y == k] - offset, 0.9 * 500**-0.2)(grid - offset) for k in (0, 1)]
    assert_close(integrate.trapezoid(actual, grid), 1, 0.02)
    assert_close(actual * scale, np.multiply(exact, scale), 0.02)


def test_log_joint_rejects_trees():
    with pytest.raises(ValueError, match="log_joint requires naive Bayes members"):
        jaxnb.log_joint(fit_cached(FOREST), X)
