"""Reads text files in the encodings that editors and spreadsheets save them in."""

import gzip
import logging
import zlib
from pathlib import Path

import chardet

from sweepfleet.base.errors import SweepfleetError

log = logging.getLogger(__name__)

# A column of names is too little text to tell code pages apart: given more of them, detectors take José for Russian.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def read_text(path: Path) -> str:
    """Give a file's text, with no byte order mark and with \\n for every line end."""
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        encoding = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)["encoding"]
        text = raw.decode(str(encoding))
    except FileNotFoundError:
        raise SweepfleetError(f"There is no file {path}. Check the path.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise SweepfleetError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error
    except (LookupError, UnicodeDecodeError):
        raise SweepfleetError(f"{path} is damaged, or is not text (a workbook is not). Save it as UTF-8.") from None
    if encoding == "Windows-1252":
        log.warning("%s is not UTF-8, and is read as Windows-1252. If its letters look wrong, save it as UTF-8.", path)
    return text.replace("\r\n", "\n").replace("\r", "\n")
