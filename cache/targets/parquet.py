"""A Parquet data set as a target: one file for each forecast, which a rename or one upload replaces whole."""

import json
import os
import re
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
import tenacity

from sweepfleet.base.values import key_of
from sweepfleet.cache.backends import Folder, is_refusal, open_backend
from sweepfleet.cache.store import is_url
from sweepfleet.cache.targets.base import TargetError, UnfitError
from sweepfleet.cache.targets.casts import CANNOT
from sweepfleet.cache.targets.columns import Columns, Fitted
from sweepfleet.cache.targets.table import TableTarget

T = TypeVar("T")

# It has no rows. As Parquet, it does not disturb a reader that takes every file in the folder.
COLUMNS_FILE = "0-columns.parquet"
PATIENCE = 60  # seconds

_OUR_FILE = re.compile(r"forecast-.*[0-9a-f]{32}\.parquet")
_LABELS = b"sweepfleet.labels"
_ABANDONED_AFTER = 3600  # seconds
_WRITES_AT_ONCE = 8


class ParquetTarget(TableTarget):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._threads = ThreadPoolExecutor(_WRITES_AT_ONCE, "sweepfleet-target")
        self._aside = None
        if is_url(name):
            try:
                self._files = open_backend(name)
            except (ImportError, ValueError) as error:
                fix = 'Install sweepfleet with its "s3" extra.' if name.startswith("s3") else "Correct the URL."
                raise TargetError(f"The target {name} cannot be opened: {error}. {fix}") from error
        else:
            # polars reads hidden files too, so unfinished ones lie beside the folder and not in it.
            folder = Path(os.path.realpath(name))
            self._aside = folder.parent / f".{folder.name[:50]}.unfinished"
            self._files = Folder(folder, self._aside)

    def close(self) -> None:
        """Wait for the writes that have begun, and clear away what killed batches left."""
        self._threads.shutdown(cancel_futures=True)
        if not self._aside:
            return
        with suppress(OSError):
            for file in self._aside.iterdir():
                if file.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                    file.unlink()

    def _find_columns(self) -> Columns | None:
        content = self._attempt(self._read_any_file)
        if content is None:
            return None
        try:
            schema = pq.read_schema(pa.BufferReader(content))
            return Columns(self.name, schema, json.loads(schema.metadata[_LABELS]))
        except (OSError, KeyError, *CANNOT):
            raise TargetError(
                f"The columns of {self.name} cannot be read. Remove its damaged {COLUMNS_FILE}, or choose a new target."
            ) from None

    def _read_any_file(self) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._files.read(COLUMNS_FILE)
        # Each file has the columns, so the data set outlives a rule that removes its oldest files.
        names = sorted(name for name in self._files.names("") if not name.startswith("."))
        if others := [name for name in names if name != COLUMNS_FILE and not _OUR_FILE.fullmatch(name)]:
            raise TargetError(
                f'{self.name} holds other things than forecasts, such as "{others[0]}". Choose a new or empty folder.'
            )
        return self._files.read(names[0]) if names else None

    def _offer_columns(self, schema: pa.Schema) -> None:
        try:
            content = _encode(schema.with_metadata({_LABELS: json.dumps(self._labels.names)}).empty_table())
        except CANNOT as error:
            raise UnfitError(f"Parquet cannot hold the forecast: {error}. Cast that column in `predict`.") from None

        def create() -> None:
            with suppress(FileExistsError):
                self._files.put(COLUMNS_FILE, content, exclusive=True, durable=True)

        self._attempt(create)

    def _try_writing(self) -> None:
        if not self._files.creates_exclusively:
            raise TargetError(f"{self.name} cannot create a file exclusively. Use a folder, or S3.")
        # Readers pass over a file that is hidden, empty and not named as Parquet.
        probe = f".probe-{uuid.uuid4().hex}"
        self._attempt(lambda: self._files.put(probe, b"", exclusive=False, durable=False))
        self._attempt(lambda: self._files.delete(probe))

    def _write(self, columns: Columns, forecasts: Sequence[Fitted]) -> list[str | None]:
        return list(self._threads.map(self._write_one, forecasts))

    def _write_one(self, forecast: Fitted) -> str | None:
        # An empty forecast gets a file too: removing one would fail a reader that has just listed it.
        name, content = _file_name(forecast), _encode(forecast.rows)
        try:
            self._attempt(lambda: self._files.put(name, content, exclusive=False, durable=True))
        except TargetError as error:
            self._try_writing()
            return str(error)
        return None

    def _attempt(self, operation: Callable[[], T]) -> T:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            # Whoever mistyped an address should hear of it soon.
            stop=tenacity.stop_after_delay(PATIENCE if self._columns else PATIENCE / 12),
            wait=tenacity.wait_exponential(multiplier=0.1, max=5),
            reraise=True,
        )
        try:
            return operation() if self._aside else retrying(operation)
        except TargetError:
            raise
        except Exception as error:
            raise TargetError(f"The target {self.name} cannot be written: {error}. {self._fix(error)}") from error

    def _fix(self, error: Exception) -> str:
        if isinstance(error, NotADirectoryError | FileExistsError):
            return "A file is where a folder should be: move it, or choose another target."
        if self._aside:
            return (
                f"Check the free space, and the right to write there and in {self._aside}, which holds unfinished "
                "files. If the target is a mount point, or its parent is closed to you, choose a folder inside it."
            )
        if isinstance(error, FileNotFoundError):
            return "Create its bucket, or correct the URL."
        return "Check the URL, the network, and this machine's credentials and their right to read and write there."


def _may_pass(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, TargetError | FileNotFoundError):
        return False
    return not is_refusal(error)


def _file_name(forecast: Fitted) -> str:
    """The digest tells forecasts apart, and the words are for people. Changing either would double stored rows."""
    identity = forecast.identity()
    words = [re.sub(r"[^A-Za-z0-9-]+", "_", "null" if text is None else text)[:24] for _, text in identity]
    return f"forecast-{'-'.join(words)[:120]}-{key_of(identity)}.parquet"


def _encode(rows: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(rows, sink)
    return bytes(sink.getvalue())
