"""A DuckDB for one piece of arithmetic. It reads the ledger's files from a scratch folder, and spills there."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.store import Store, local_disk

_MEMORY_LIMIT = "600MB"
# Each thread needs its own share of that memory.
_THREADS = 2
_FILES_AT_ONCE = 8


class Database:
    def __init__(self, store: Store, folder: Path, connection: duckdb.DuckDBPyConnection) -> None:
        self._store, self._folder, self._connection = store, folder, connection

    def load(self, name: str, paths: Sequence[str], schema: pa.Schema) -> int:
        """Make a view of these files with at least these columns. Gives how many of the files exist."""
        folder = self._folder / name
        with local_disk(folder):
            folder.mkdir(exist_ok=True)
            for earlier in folder.iterdir():
                earlier.unlink()
            pq.write_table(schema.empty_table(), folder / "columns")
            for start in range(0, len(paths), _FILES_AT_ONCE):
                some = paths[start : start + _FILES_AT_ONCE]
                for path, content in zip(some, self._store.read_many(some), strict=True):
                    if content is not None:
                        self._require_parquet(path, content)
                        (folder / Path(path).name).write_bytes(content)
        files = sorted(map(str, folder.iterdir()))
        self._connection.read_parquet(files, union_by_name=True).create_view(name)
        return len(files) - 1

    def add(self, name: str, table: pa.Table) -> None:
        self._connection.register(name, table)

    def run(self, sql: str, **values: Any) -> None:
        self._connection.execute(sql, values)

    def rows(self, sql: str, **values: Any) -> list[tuple[Any, ...]]:
        return self._connection.execute(sql, values).fetchall()

    def table(self, sql: str) -> pa.Table:
        return self._connection.sql(sql).to_arrow_table()

    def parquet(self, sql: str) -> bytes:
        self._connection.sql(sql).write_parquet(str(file := self._folder / "written"), compression="zstd")
        return file.read_bytes()

    def _require_parquet(self, path: str, content: bytes) -> None:
        try:
            pq.read_metadata(pa.BufferReader(content))
        except (OSError, pa.ArrowException):
            raise SweepfleetError(
                f"{self._store.locate(path)} is damaged. Restore it from a backup. Or remove the fleet's accuracy "
                "folder, and what the target and the source still have is scored again."
            ) from None


@contextmanager
def database(store: Store) -> Iterator[Database]:
    with tempfile.TemporaryDirectory(prefix="sweepfleet-") as folder:
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            # It goes by path, and one path holds one file after another.
            "enable_external_file_cache": False,
            "preserve_insertion_order": False,
            # It misjudges the sizes of our views. So each join has its smaller side on the right, and is left so.
            "disabled_optimizers": "join_order,build_side_probe_side",
            "memory_limit": _MEMORY_LIMIT,
            "threads": _THREADS,
            "temp_directory": f"{folder}/spilled",
        }
        try:
            with duckdb.connect(config=config) as connection:
                connection.execute("set enable_progress_bar = false")
                yield Database(store, Path(folder), connection)
        except duckdb.Error as error:
            is_full = isinstance(error, duckdb.IOException | duckdb.OutOfMemoryException)
            fix = f" Check the free space in {Path(folder).parent}." * is_full
            raise SweepfleetError(f"DuckDB could not work out the figures: {error}{fix}") from error
