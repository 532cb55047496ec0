"""Keeps what the user's code prints, down to the file descriptors, so that C libraries and crashes are caught too."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_LOG_BYTES = 1_000_000


@contextmanager
def captured(log: Path) -> Iterator[None]:
    _flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with log.open("ab", buffering=0) as file:
        for descriptor in originals:
            os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        _flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)


def read_log(log: Path) -> bytes:
    """Give a log whole, or its start and its end."""
    try:
        size = log.stat().st_size
    except FileNotFoundError:
        size = 0
    if not size:
        return b""
    with log.open("rb") as file:
        if size <= MAX_LOG_BYTES:
            return file.read()
        start = file.read(MAX_LOG_BYTES // 4)
        file.seek(-MAX_LOG_BYTES * 3 // 4, os.SEEK_END)
        return start + b"\n[... left out ...]\n" + file.read()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
