"""Save and load a model as one safetensors file."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfoNotFoundError

import jax
import numpy as np

from jaxnb.backend.progress import show_progress
from jaxnb.core.settings import check_concrete
from jaxnb.model.params import check_params, read_params
from jaxnb.storage.atomic_write import write_atomically
from jaxnb.storage.container import RECOVERY_HINT, read_container, serialize_container
from jaxnb.storage.metadata import encode_metadata
from jaxnb.storage.structure import decode_structure, encode_structure
from jaxnb.stream.state import Stream


@show_progress
def save(
    path: str | os.PathLike[str], params: Any, *, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write a model or a stream. If that fails, a file already at `path` stays intact.

    Args:
        path: The file to write.
        params: A fitted model or estimator, or a stream.
        metadata: A JSON-serializable dict to store with it, such as a threshold or a
            note. `load_metadata` reads it back.

    Returns:
        Nothing. The file is in the safetensors format.

    Examples:
        >>> import jax, jaxnb, tempfile
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     jaxnb.save(f"{directory}/model.safetensors", params)
        ...     print(os.listdir(directory))
        ['model.safetensors']
    """
    params = params if isinstance(params, Stream) else read_params(params)
    check_concrete("save", params)
    tensors: dict[str, np.ndarray] = {}
    root = encode_structure(params, "params", tensors)
    text = json.dumps(root, ensure_ascii=False, separators=(",", ":"))
    structure = text.encode(errors="surrogatepass")  # `json.loads` uses the same error handler.
    if metadata is not None:
        tensors["metadata"] = np.frombuffer(encode_metadata(metadata).encode(), np.uint8)
    write_atomically(Path(path), serialize_container(structure, tensors))


@show_progress
def load(path: str | os.PathLike[str]) -> Any:
    """Read the model or the stream that `save` wrote. No code from the file is run.

    Args:
        path: The file to read.

    Returns:
        The `Params` or the `Stream`.

    Examples:
        >>> import jax, jaxnb, tempfile
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     jaxnb.save(f"{directory}/model.safetensors", params)
        ...     loaded = jaxnb.load(f"{directory}/model.safetensors")
        >>> print(jaxnb.predict(loaded, [[2.4], [2.6]]))
        [0 1]
    """
    name, (version, structure, tensors) = repr(os.fspath(path)), read_container(path)
    try:
        params = decode_structure(json.loads(structure), tensors, version)
        if isinstance(params, Stream):
            return params
        check_params(params)
        # A stream counts its rows in float64, which `device_put` would downcast.
        model = jax.device_put(params.model)._replace(class_size=params.model.class_size)
        return dataclasses.replace(params, model=model)
    except (ModuleNotFoundError, ZoneInfoNotFoundError) as error:
        error.add_note(
            f"The labels or column names in {name} require the missing module or time zone. "
            "Install pandas and tzdata."
        )
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{name} is corrupt: it contains no model ({error!r}). {RECOVERY_HINT}"
        ) from None


def load_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read the `metadata` that was passed to `save`.

    Args:
        path: The file to read.

    Returns:
        The dict, with lists for tuples and arrays. It is empty if the file has none.

    Examples:
        >>> import jax, jaxnb, tempfile
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     jaxnb.save(f"{directory}/model.safetensors", params, metadata={"threshold": 0.2})
        ...     print(jaxnb.load_metadata(f"{directory}/model.safetensors"))
        {'threshold': 0.2}
    """
    _, _, tensors = read_container(path)
    return json.loads(bytes(tensors.get("metadata", b"{}")))
