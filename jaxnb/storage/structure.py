"""Convert between a tree of records and its JSON structure with named tensors."""

import sys
from importlib import import_module
from typing import Any

import jax
import numpy as np

from jaxnb.model.description import get_display_name
from jaxnb.storage.records import RECORDS, TAGS
from jaxnb.storage.scalars import SCALARS
from jaxnb.storage.upgrades import get_upgrade


def encode_structure(value: Any, path: str, tensors: dict[str, np.ndarray]) -> Any:
    """Return `value` as JSON data. Its arrays are added to `tensors` under their dotted paths."""
    if isinstance(value, np.ndarray | jax.Array):
        tensors[path] = np.asarray(value, order="C")
        return {"tensor": path}
    if isinstance(value, np.generic) and value.dtype.kind not in "Mm":
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if type(value) is tuple:
        return [encode_structure(item, f"{path}.{i}", tensors) for i, item in enumerate(value)]
    if tag := TAGS.get(type(value)):
        fields = RECORDS[tag].get_stored_fields(value).items()
        return {tag: {n: encode_structure(field, f"{path}.{n}", tensors) for n, field in fields}}
    for tag, scalar in SCALARS.items():
        if isinstance(value, getattr(sys.modules.get(scalar.module), scalar.name, ())):
            return {tag: encode_structure(scalar.encode(value), path, tensors)}
    raise ValueError(
        f"The model cannot be saved: {path} is {get_display_name(value)}. The file format "
        "cannot serialize user-defined functions or types. Convert such labels or column names to "
        "str, or pickle the model."
    )


def decode_structure(node: Any, tensors: dict[str, np.ndarray], version: int) -> Any:
    """Invert `encode_structure`, upgrading the records from the format version `version`."""
    if isinstance(node, list):
        return tuple(decode_structure(item, tensors, version) for item in node)
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    if tag == "tensor":
        return tensors[content]
    if scalar := SCALARS.get(tag):
        cls = getattr(import_module(scalar.module), scalar.name)
        return scalar.decode(cls, decode_structure(content, tensors, version))
    build = get_upgrade(version, tag) or RECORDS[tag].build_instance
    return build({n: decode_structure(field, tensors, version) for n, field in content.items()})
