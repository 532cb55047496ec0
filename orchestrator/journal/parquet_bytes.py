"""Parquet in memory, for tables of a few small columns beside one of whole records as JSON."""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

# Reading one record unpacks its whole row group.
ROWS_IN_A_GROUP = 256


def to_parquet(schema: pa.Schema, rows: Iterable[Sequence[Any]], rows_in_a_group: int = ROWS_IN_A_GROUP) -> bytes:
    """The first column gets statistics, by which a reader can pass over row groups."""
    sink, unwritten = pa.BufferOutputStream(), iter(rows)
    options = {"use_dictionary": False, "write_statistics": schema.names[:1], "write_page_checksum": True}
    with pq.ParquetWriter(sink, schema, compression="zstd", store_schema=False, **options) as writer:
        while group := [row for _, row in zip(range(rows_in_a_group), unwritten, strict=False)]:
            writer.write_table(pa.table(list(map(list, zip(*group, strict=True))), schema=schema))
    return bytes(sink.getvalue())


class LazyTable:
    """`columns` has all but the last column. Indexing gives that one's values, which are unpacked on first use."""

    def __init__(self, content: bytes) -> None:
        file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True, pre_buffer=False)
        *small, self._large = file.schema.names
        self.columns: pa.Table = file.read(small, use_threads=False)
        self._content, self._metadata, self._groups = content, file.metadata, dict[int, list[bytes]]()

    def __getitem__(self, row: int) -> bytes:
        group, place = divmod(row, int(self._metadata.row_group(0).num_rows))
        if group not in self._groups:
            options = {"metadata": self._metadata, "page_checksum_verification": True, "pre_buffer": False}
            file = pq.ParquetFile(pa.BufferReader(self._content), **options)
            self._groups[group] = file.read_row_group(group, [self._large], use_threads=False)[0].to_pylist()
        return self._groups[group][place]
