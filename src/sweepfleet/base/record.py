"""The base of every stored document."""

from typing import Any

import pydantic

_NO_FIELDS: set[str] = set()


class Record(pydantic.BaseModel, frozen=True):
    """A JSON document in the store. Unknown fields are ignored, so a later release may add some."""

    def model_post_init(self, context: Any, /) -> None:
        """Forget which fields were given. Nothing asks, and those sets would take half of a large batch's memory."""
        object.__setattr__(self, "__pydantic_fields_set__", _NO_FIELDS)
