"""How data gets into the page."""

import base64
import gzip

import pydantic_core


def packed(document: object) -> str:
    """Give JSON as `unpack` in common.js reads it. It is far smaller, and no text in it can end its element."""
    text = pydantic_core.to_json(document, inf_nan_mode="null")
    return base64.b64encode(gzip.compress(text, compresslevel=5)).decode()
