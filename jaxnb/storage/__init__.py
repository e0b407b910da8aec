"""Save, load and pickle models. `docs/file-format.md` describes the format."""

from jaxnb.storage.api import load, load_metadata, save
from jaxnb.storage.legacy_pickles import migrate_pickles
from jaxnb.storage.pickling import restore_record
from jaxnb.storage.records import RECORDS

__all__ = ["RECORDS", "load", "load_metadata", "migrate_pickles", "restore_record", "save"]
