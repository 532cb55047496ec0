"""The base of every stored document."""

import pydantic


class Record(pydantic.BaseModel, frozen=True):
    """A JSON document in the store. Unknown fields are ignored, so a later release may add some."""
