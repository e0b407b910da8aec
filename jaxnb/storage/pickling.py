"""Pickle every record by its tag, stored field names and format version.

A pickle then names only `jaxnb.storage.restore_record`, and no other module or class of jaxnb's.
Pickle itself handles the fields' values: arrays, other leaves, and users' classes and functions.
"""

import copyreg
from typing import Any

from jaxnb.core.settings import Settings
from jaxnb.storage.container import check_version
from jaxnb.storage.records import RECORDS, TAGS, VERSION
from jaxnb.storage.upgrades import get_upgrade


def restore_record(version: int, tag: str, stored_fields: dict[str, Any]) -> Any:
    """Build one record of a pickle. Pickles depend on this function's name and signature.

    Args:
        version: The format version that wrote the record.
        tag: The record's key in `RECORDS`.
        stored_fields: The fields' values by their stored names.

    Returns:
        An instance of the record's current class.
    """
    check_version("The pickle", version)
    if upgrade := get_upgrade(version, tag):
        return upgrade(stored_fields)
    record = RECORDS[tag]
    if not issubclass(record.cls, Settings):
        return record.build_instance(stored_fields)
    # After `jax.tree.map` or `jax.vmap`, the leaves of settings may fail their validation.
    instance = object.__new__(record.cls)
    record.assign_attributes(instance, record.get_attributes(stored_fields))
    return instance


def reduce_record(instance: Any) -> tuple[Any, ...]:
    tag = TAGS[type(instance)]
    return restore_record, (VERSION, tag, RECORDS[tag].get_stored_fields(instance))


restore_record.__module__ = "jaxnb.storage"  # Pickles reference the function by this public path.
for record_class in TAGS:
    copyreg.pickle(record_class, reduce_record)
