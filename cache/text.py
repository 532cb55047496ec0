"""Reads text files in the encodings that editors and spreadsheets save them in."""

import gzip
import logging
import re
import zlib
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from sweepfleet.base.errors import SweepfleetError

log = logging.getLogger(__name__)

_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_WINDOWS = ["cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gbk", "cp949", "cp950"]


def read_text(path: Path) -> str:
    """Give a file's text, with no byte order mark and with \\n for every line end."""
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except FileNotFoundError:
        raise SweepfleetError(f"There is no file {path}. Check the path.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise SweepfleetError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15", b"\x1f\x8b")):
        raise SweepfleetError(f"{path} is a workbook, an archive or Parquet, and not text. Save it as CSV UTF-8.")
    readings = from_bytes(raw, cp_isolation=_UNICODE + _WINDOWS, threshold=1e9, preemptive_behaviour=False)
    reading = max(readings, key=_preference, default=None)
    text = str(reading)
    # Windows-1252 makes Ã and â€ of the UTF-8 half of a joined file.
    if not reading or "\0" in text[:4096] or (reading.encoding == "cp1252" and re.search("Ã[\x80-¿]|â€", text)):
        raise SweepfleetError(f"{path} is damaged, mixes encodings or is not text. Save it again as UTF-8.")
    if reading.encoding in _WINDOWS and (word := re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text)):
        message = '%s is not UTF-8. Read as %s, it has "%s"; if that is wrong, save it as UTF-8.'
        log.warning(message, path, reading.encoding, word[0])
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _preference(reading: CharsetMatch) -> tuple[bool, ...]:
    """The library ranks readings as prose. On a short list of names, that takes Köln for Chinese."""
    head, encodings = str(reading)[:4096], reading.could_be_from_charset
    western = "cp1252" in encodings and reading.chaos < 0.35
    return reading.bom, "\n" in head or "\r" in head, "\0" not in head, "utf_8" in encodings, western
