"""A folder of Parquet and CSV files as a source."""

from __future__ import annotations

import glob
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from sweepfleet.base.values import Value, key_of
from sweepfleet.cache.sources.base import SourceError
from sweepfleet.cache.sources.files.catalog import fingerprint, mentions, tables_for
from sweepfleet.cache.sql import Dialect, Query

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class FilesSource:
    """Each Parquet or CSV file in the folder is a table, and so is each sub-folder of Parquet files."""

    folder: Path
    dialect: ClassVar[Dialect] = "duckdb"

    def identity(self) -> dict[str, str]:
        return {"files": str(self._resolved())}

    def declared_zone(self) -> str:
        return "UTC"

    def time_zone(self, cancel: threading.Event | None = None) -> str:
        return "UTC"

    def check(self, query: Query) -> None:
        from sweepfleet.cache.sources.files import duck

        duck.check(self._resolved(), query)

    def stamps(self, query: Query, keys: Sequence[Mapping[str, Value]]) -> list[str]:
        if not mentions(query.sql).path_sql:
            return [self.stamp(query)] * len(keys)
        return [self.stamp(replace(query, values={**query.values, **each})) for each in keys]

    def last_changes(self, statements: Sequence[str], tag: Mapping[str, str], cancel: threading.Event) -> list[str]:
        return ["see the stamps"] * len(statements)

    def views(self, statements: Sequence[str], tag: Mapping[str, str], cancel: threading.Event) -> list[list[str]]:
        return [[] for _ in statements]

    def stamp(self, query: Query) -> str:
        folder = self._resolved()
        files = [file for table in tables_for(folder, query.sql) for file in table.files]
        patterns = list(mentions(query.sql).paths)
        if mentions(query.sql).path_sql:
            from sweepfleet.cache.sources.files import duck

            patterns += [path for path in duck.computed_paths(folder, query) if path not in patterns]
        for pattern in patterns:
            files += [folder / match for match in sorted(glob.glob(pattern, root_dir=folder, recursive=True))]  # noqa: PTH207
        return key_of(*map(fingerprint, files))

    def read(self, query: Query, cancel: threading.Event) -> AbstractContextManager[pa.RecordBatchReader]:
        from sweepfleet.cache.sources.files import duck

        return duck.read(self._resolved(), query, cancel)

    def _resolved(self) -> Path:
        if not self.folder.is_dir():
            raise SourceError(
                f"There is no folder {self.folder}. Put your Parquet or CSV files there, "
                "or set files or snowflake under [source] in sweepfleet.toml."
            )
        return self.folder.resolve()
