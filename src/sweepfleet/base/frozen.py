"""A quicker `dataclasses.replace` for the batch's state, which is copied some hundred times for each subset."""

from typing import Any, TypeVar

T = TypeVar("T")


def replace(value: T, /, **changes: Any) -> T:
    """Copy a dataclass that has no slots and no `__post_init__`. Its cached properties are left behind."""
    fields = value.__dataclass_fields__.keys()  # type: ignore[attr-defined]
    if not changes.keys() <= fields:
        raise TypeError(f"{type(value).__name__} has no field {min(changes.keys() - fields)}")
    copy, known = object.__new__(type(value)), vars(value)
    vars(copy).update(known if len(known) == len(fields) else {name: known[name] for name in fields}, **changes)
    return copy
