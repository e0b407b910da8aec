"""Fit and score Dask frames and arrays by map-reduce. Dask handles scheduling and retries."""

from jaxnb.dask.api import fit, posterior, predict

__all__ = ["fit", "posterior", "predict"]
