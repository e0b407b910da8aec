"""Validate the caller's metadata and encode it as JSON."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np


def encode_metadata(metadata: Mapping[str, Any]) -> str:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata is a {type(metadata).__name__}. Pass a dict with str keys.")
    return json.dumps(convert_to_json(metadata, "metadata"))


def convert_to_json(value: Any, path: str) -> Any:
    """Raise for a value that would not round-trip, or that strict JSON parsers reject."""
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype.kind not in "Mm":
        value = value.tolist()
    if isinstance(value, Mapping):
        if invalid_keys := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"{path} has the key {invalid_keys[0]!r}. Convert its keys to str.")
        return {key: convert_to_json(item, f"{path}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json(item, f"{path}[{i}]") for i, item in enumerate(value)]
    if isinstance(value, float) and not np.isfinite(value):
        raise ValueError(f"{path} is {value}, which is not JSON-serializable. Pass None or a str.")
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"{path} is a {type(value).__name__}, which is not JSON-serializable. Convert it to a "
        "str, a number, a boolean, None, or a list or a dict of those."
    )
