"""The mapping between one Python class and its stored fields."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any


class RecordType:
    """A dataclass or named tuple `cls`, with `attribute="stored name"` for each of its fields."""

    def __init__(self, cls: type, /, **stored_names: str) -> None:
        self.cls, self.stored_names = cls, stored_names
        self.attribute_names = {stored: name for name, stored in stored_names.items()}

    @cached_property
    def field_names(self) -> tuple[str, ...]:
        """The fields of `cls`, in its order. Raises `TypeError` unless all of them are mapped."""
        if dataclasses.is_dataclass(self.cls):
            names = tuple(field.name for field in dataclasses.fields(self.cls))
        else:
            names = self.cls._fields  # type: ignore[attr-defined]
        if sorted(names) != sorted(self.attribute_names.values()):
            raise TypeError(
                f"{self.cls.__name__} has the fields {names}, but RECORDS maps "
                f"{self.stored_names}. Give each field one unique stored name in "
                "jaxnb/storage/records.py."
            )
        return names

    def get_stored_fields(self, instance: Any) -> dict[str, Any]:
        return {self.stored_names[name]: getattr(instance, name) for name in self.field_names}

    def get_attributes(self, stored_fields: Mapping[str, Any]) -> dict[str, Any]:
        return {self.attribute_names[name]: value for name, value in stored_fields.items()}

    def build_instance(self, stored_fields: Mapping[str, Any]) -> Any:
        return self.cls(**self.get_attributes(stored_fields))

    def assign_attributes(self, instance: Any, attributes: Mapping[str, Any]) -> None:
        """Initialize a dataclass instance without validation. Absent fields get their defaults."""
        for field in dataclasses.fields(self.cls):
            if field.name in attributes:
                value = attributes[field.name]
            elif field.default_factory is not dataclasses.MISSING:
                value = field.default_factory()
            elif field.default is not dataclasses.MISSING:
                value = field.default
            else:
                raise TypeError(
                    f"The stored {self.cls.__name__} is missing the field {field.name!r}."
                )
            object.__setattr__(instance, field.name, value)
