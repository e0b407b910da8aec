"""Basis functions over a column's bins, and contrasts over its interaction bins."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxnb.backend.arrays import AnyArray, divide_safely, get_namespace
from jaxnb.backend.double_float import compute_relative_difference, is_greater

N_LINEAR_BASES, N_COSINE_BASES = 2, 8
COSINE_DECAY = 1.25  # The amplitude of a cosine is frequency ** -COSINE_DECAY.
MAX_Z_SCORE = 4.0
N_CONTRASTS = 16


class Bases(NamedTuple):
    """Basis functions, scaled so that their coefficients share a prior. They are not stored."""

    # The smooth basis has the linear functions first, then cosines of increasing frequency.
    smooth: Float[AnyArray, "numeric column_bins bases"]
    # A column's contrasts are uncorrelated over the training rows. An interaction is a weighted sum
    # of products of two columns' contrasts.
    contrasts: Float[AnyArray, "columns interaction_bins contrasts"]


def center_basis(basis: AnyArray, count: AnyArray) -> Float[AnyArray, "columns bins basis"]:
    """Subtract the mean weighted by `count`, and set empty bins to 0."""
    weight = divide_safely(count, count.sum(1, keepdims=True))[..., None]
    mean = (weight * basis).sum(1, keepdims=True)
    return get_namespace(basis, count).where(weight > 0, basis - mean, 0)


def build_cosine_basis(
    count: Float[AnyArray, "columns bins"], n_cosines: int, decay: float
) -> AnyArray:
    """A centered cosine (DCT-II) basis over the used bins, with amplitudes frequency ** -decay.

    With `decay=1`, independent normal coefficients give the prior of a random walk.
    """
    xp, dtype = get_namespace(count), count.dtype
    n_bins = xp.maximum((count > 0).sum(1, dtype=dtype), 1)[:, None, None]
    frequency = np.arange(1, n_cosines + 1, dtype=dtype)[None, None]
    position = (np.arange(count.shape[1], dtype=dtype)[None, :, None] + 0.5) / n_bins
    return center_basis(
        xp.where(frequency < n_bins, xp.cos(np.pi * position * frequency) / frequency**decay, 0),
        count,
    )


def build_smooth_basis(
    bin_medians: Float[AnyArray, "numeric column_bins 2"],
    count: Float[AnyArray, "numeric column_bins"],
) -> Float[AnyArray, "numeric column_bins bases"]:
    """The standardized soft-clipped value, the standardized rank, and the cosine basis."""
    xp, dtype = get_namespace(bin_medians, count), count.dtype
    fraction = divide_safely(count, count.sum(1, keepdims=True))

    def standardize_values(values: AnyArray) -> AnyArray:
        values = center_basis(values[..., None], count)[..., 0]
        # Scale `values` to [-1, 1], so that their squares do not overflow.
        values = divide_safely(values, xp.abs(values).max(1, keepdims=True))
        return divide_safely(values, xp.sqrt((fraction * values**2).sum(1, keepdims=True)))

    last_bin = (count > 0).sum(1)[:, None, None].clip(1) - 1
    low, high = bin_medians[:, :1], xp.take_along_axis(bin_medians, last_bin, 1)
    largest = xp.where(is_greater(-low, high)[..., None], low, high)
    value = xp.sign(largest[..., 0]) * compute_relative_difference(bin_medians, largest)
    value = xp.where(xp.isnan(value), 0, value).astype(dtype)
    value = standardize_values(value)
    # Soft clipping is logarithmic beyond MAX_Z_SCORE, which limits the leverage of outliers but
    # preserves their order.
    clipped = value.clip(-MAX_Z_SCORE, MAX_Z_SCORE)
    value = clipped + xp.arcsinh(value - clipped)
    linear_basis = xp.stack(
        [standardize_values(value), standardize_values(xp.cumsum(fraction, 1) - fraction / 2)], 2
    )
    return xp.concatenate(
        [linear_basis, build_cosine_basis(count, N_COSINE_BASES, COSINE_DECAY)], 2
    )


def orthogonalize_basis(
    basis: AnyArray, fraction: AnyArray
) -> Float[AnyArray, "columns interaction_bins contrasts"]:
    """Gram-Schmidt orthogonalization under the weights `fraction`, without normalization."""
    xp, basis = get_namespace(basis, fraction), center_basis(basis, fraction)
    for index in range(basis.shape[2] - 1):
        function = basis[..., index, None]
        inner_product = (fraction[..., None] * function * basis).sum(1, keepdims=True)
        projection = inner_product / (inner_product[..., index, None] + 1e-9)
        basis = (
            basis
            - xp.where(np.arange(basis.shape[2])[None, None] > index, projection, 0) * function
        )
    return basis


def build_contrasts(
    fraction: Float[AnyArray, "columns interaction_bins"],
    numeric: Int[AnyArray, " numeric"],
    nominal: Int[AnyArray, " nominal"],
) -> Float[AnyArray, "columns interaction_bins contrasts"]:
    """Each column's contrasts, given the `fraction` of the rows in each interaction bin.

    A numeric column's contrasts are a missing-value indicator and cosines. A nominal column's are
    the indicators of its most frequent levels.
    """
    xp, dtype, n_bins = get_namespace(fraction, numeric), fraction.dtype, fraction.shape[1]
    cosines = build_cosine_basis(fraction[numeric, :-1], N_CONTRASTS - 1, decay=1.0) * 2**0.5
    indicator = np.outer(np.arange(n_bins) == n_bins - 1, np.arange(N_CONTRASTS) == 0)
    numeric_contrasts = xp.pad(cosines, [(0, 0), (0, 1), (1, 0)]) + indicator[None].astype(dtype)
    nominal_contrasts = np.tile(np.eye(n_bins, N_CONTRASTS, dtype=dtype), (len(nominal), 1, 1))
    column_order = xp.argsort(xp.concatenate([numeric, nominal]))
    contrasts = xp.concatenate([numeric_contrasts, nominal_contrasts])[column_order]
    return orthogonalize_basis(contrasts, fraction)
