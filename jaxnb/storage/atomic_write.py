"""Replace a file atomically, so that a failed write leaves its previous content."""

import os
import shutil
import uuid
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    target = path.resolve()  # Replace a symlink's target, not the symlink.
    temporary_path = target.with_name(f".jaxnb-{uuid.uuid4().hex}")
    try:
        with temporary_path.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)
