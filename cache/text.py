"""Reads text files in the encodings that editors and spreadsheets save them in."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from sweepfleet.base.errors import SweepfleetError

log = logging.getLogger(__name__)

_BLOCK = 1 << 20
# UTF-32 comes first, since its mark begins with UTF-16's.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}
_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a workbook or an archive",
    (b"PAR1\x15",): "a Parquet file",
    (b"\x1f\x8b",): "compressed",
}
_OTHER_SCRIPTS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp936", "cp949", "cp950"]


def read_text(path: Path) -> str:
    """Give a file's text, with no byte order mark and with \\n for every line end."""
    with open_text(path, encoding_of(path)) as file:
        return file.read()


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    with _open_bytes(path) as raw, io.TextIOWrapper(raw, encoding) as file:
        yield file


def encoding_of(path: Path) -> str:
    """Name the encoding of a whole file. One that the bytes do not prove is logged as a warning."""
    with _open_bytes(path) as file:
        head = file.read(4096)
    for starts, what in _NOT_TEXT.items():
        if head.startswith(starts):
            raise SweepfleetError(f"{path} is {what}, not text. Save it as text (CSV UTF-8, in a spreadsheet).")
    marked = next((name for marks, name in _MARKS.items() if head.startswith(marks)), None)
    if not marked and b"\0" in head:
        marked = "utf-16-be" if head[::2].count(0) > head[1::2].count(0) else "utf-16-le"
        if head.count(0) < len(head) / 8:
            raise SweepfleetError(f"{path} holds zero bytes, so it is not text. Save it as UTF-8 text.")
    sample = _undecodable(path, marked or "utf-8")
    if sample is None:
        return marked or "utf-8"
    guess = None if marked else _code_page(sample)
    # Valid UTF-8 beside the bad bytes means that two files were joined, and no one code page reads both.
    mixed = guess == "cp1252" and re.search(rb"\xc3[\x80-\xbf]|\xe2\x80[\x80-\xbf]", sample)
    if not guess or mixed or _undecodable(path, guess):
        raise SweepfleetError(f"{path} is damaged, or mixes encodings. Save it again as UTF-8.")
    word = re.findall(r"\w{0,20}[^\x00-\x7f]\w{0,20}", sample.decode(guess, "ignore"))[:1]
    log.warning('%s is not UTF-8. Read as %s, it has "%s"; if that is wrong, save it as UTF-8.', path, guess, *word)
    return guess


def _code_page(sample: bytes) -> str | None:
    # Detectors cannot tell the Latin code pages apart on a short list, but other scripts show as runs of high bytes.
    runs = re.findall(rb"[\x80-\xff]+", sample)
    if sum(len(run) > 2 for run in runs) * 3 < len(runs):
        return "cp1252"
    from charset_normalizer import from_bytes

    match = from_bytes(sample[: sample.rfind(b"\n") + 1] or sample, cp_isolation=_OTHER_SCRIPTS).best()
    return match.encoding if match else None


def _undecodable(path: Path, encoding: str) -> bytes | None:
    """Give the first block of the file that is not in this encoding."""
    decoder = codecs.getincrementaldecoder(encoding)()
    with _open_bytes(path) as file:
        while block := file.read(_BLOCK):
            try:
                decoder.decode(block, final=not file.peek(1))
            except UnicodeError:
                return block
    return None


@contextmanager
def _open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise SweepfleetError(f"There is no file {path}. Check the path.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise SweepfleetError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error
