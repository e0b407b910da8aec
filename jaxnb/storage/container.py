"""The safetensors container: its header, checksum and tensors."""

import json
import os
import zlib

import numpy as np

from jaxnb.storage.records import VERSION

FORMAT = "jaxnb"
RECOVERY_HINT = "Restore it from a backup, or fit and save the model again."
LENGTH_PREFIX_BYTES = 8


def serialize_container(structure: bytes, tensors: dict[str, np.ndarray]) -> bytes:
    """Return the file's content. The output is deterministic."""
    from safetensors.numpy import save

    checksum = compute_checksum(structure, tensors)
    header = {"format": FORMAT, "version": str(VERSION), "checksum": checksum}
    # The structure is a tensor because safetensors limits the header to 100 MB.
    return sort_header(save(tensors | {"structure": np.frombuffer(structure, np.uint8)}, header))


def sort_header(content: bytes) -> bytes:
    """Sort the header's keys, which safetensors writes in a randomized hash map's order."""
    header_length = int.from_bytes(content[:LENGTH_PREFIX_BYTES], "little")
    header_end = LENGTH_PREFIX_BYTES + header_length
    header = json.loads(content[LENGTH_PREFIX_BYTES:header_end])
    encoded = json.dumps(header, sort_keys=True, separators=(",", ":")).encode()
    prefix = content[:LENGTH_PREFIX_BYTES]
    return b"".join([prefix, encoded.ljust(header_length), memoryview(content)[header_end:]])


def read_container(path: str | os.PathLike[str]) -> tuple[int, bytes, dict[str, np.ndarray]]:
    """Return the version, the structure and the other tensors, after verifying the checksum."""
    from safetensors import SafetensorError, safe_open

    name = repr(os.fspath(path))
    open(path, "rb").close()  # Raise an OSError that includes `path` if it cannot be opened.
    try:
        with safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
            version = read_version(name, header)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError) as error:
        raise ValueError(
            f"{name} is corrupt or not a jaxnb model file ({error}). {RECOVERY_HINT}"
        ) from None
    structure = header.get("structure", "").encode()  # Version 1 has the structure in the header.
    structure = structure or bytes(tensors.pop("structure", b""))
    if header.get("checksum") != compute_checksum(structure, tensors):
        raise ValueError(f"{name} is corrupt: checksum mismatch. {RECOVERY_HINT}")
    return version, structure, tensors


def read_version(name: str, header: dict[str, str]) -> int:
    version = header.get("version", "")
    if header.get("format") != FORMAT or not version.isdecimal():
        raise ValueError(f"{name} is not a jaxnb model. Pass a file that jaxnb.save wrote.")
    check_version(name, int(version))
    return int(version)


def check_version(source_name: str, version: int) -> None:
    if version > VERSION:
        raise ValueError(
            f"{source_name} has format version {version}, which is newer than this jaxnb's "
            f"{VERSION}. Upgrade jaxnb."
        )


def compute_checksum(structure: bytes, tensors: dict[str, np.ndarray]) -> str:
    crc = zlib.crc32(structure)
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name}{tensor.dtype}{tensor.shape}".encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"
