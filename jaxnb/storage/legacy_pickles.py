"""Load pickles from before format version 4, which reference classes by import path.

The C unpickler resolves a class through `sys.modules` and has no global hook. So the old import
paths are bound temporarily, to the current classes: code that imports one meanwhile is unaffected.
Named tuples and `Params` were pickled positionally, and so must keep their fields' order.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from functools import partialmethod
from importlib import import_module
from types import ModuleType
from typing import Any

from jaxnb.storage.legacy_names import LEGACY_TAGS
from jaxnb.storage.record_type import RecordType
from jaxnb.storage.records import RECORDS


class SharedPatches:
    """A reference-counted context, so that blocks may nest, or overlap in several threads."""

    def __init__(self) -> None:
        self.lock, self.reference_count, self.cleanup = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.reference_count:
                self.cleanup = install_patches()
            self.reference_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self.lock:
            self.reference_count -= 1
            if not self.reference_count:
                self.cleanup.close()


PATCHES = SharedPatches()


@contextmanager
def migrate_pickles() -> Iterator[None]:
    """Let `pickle.load` and `joblib.load` read pickles from before format version 4.

    Pickle or save the result again, and it loads without this context manager.

    Returns:
        A context manager. It applies to all threads, and its exit undoes all of its changes.

    Examples:
        >>> import jaxnb, pickle
        >>> content = b"cjaxnb.bags\\nSubspace\\n)\\x81(Vfraction\\nF0.5\\ndb."
        >>> with jaxnb.storage.migrate_pickles():
        ...     pickle.loads(content)
        Subspace(fraction=0.5, screen=None)
    """
    with PATCHES:
        yield


def install_patches() -> ExitStack:
    """Bind every old import path to its current class. Closing the result reverts the patches."""
    with ExitStack() as cleanup:
        for module_name, tags in LEGACY_TAGS.items():
            module = import_or_stub_module(module_name, cleanup)
            for class_name, tag in tags.items():
                record = RECORDS[tag]
                patch_attribute(module, class_name, record.cls, cleanup)
                if is_dataclass(record.cls):
                    set_state = partialmethod(set_legacy_state, record)
                    patch_attribute(record.cls, "__setstate__", set_state, cleanup)
        return cleanup.pop_all()


def import_or_stub_module(name: str, cleanup: ExitStack) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError:
        module = sys.modules[name] = ModuleType(name)
        cleanup.callback(sys.modules.pop, name, None)
        return module


def patch_attribute(target: Any, name: str, value: Any, cleanup: ExitStack) -> None:
    if name in vars(target):
        cleanup.callback(setattr, target, name, vars(target)[name])
    else:
        cleanup.callback(delattr, target, name)
    setattr(target, name, value)


def set_legacy_state(instance: Any, record: RecordType, state: dict[str, Any]) -> None:
    """Restore an old `__dict__`, whose keys are the stored names and any cached properties."""
    attributes = {record.attribute_names.get(name, name): value for name, value in state.items()}
    record.assign_attributes(instance, attributes)
    if type(instance) is not record.cls:  # A user's subclass keeps its additional attributes.
        vars(instance).update(attributes)
