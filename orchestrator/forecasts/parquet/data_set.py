"""Lists and reads the files of a Parquet target."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa

from sweepfleet.orchestrator.forecasts.base import TargetError
from sweepfleet.orchestrator.forecasts.casts import CANNOT
from sweepfleet.orchestrator.forecasts.columns import slot_of
from sweepfleet.orchestrator.forecasts.files import TargetFiles
from sweepfleet.orchestrator.forecasts.parquet import layout
from sweepfleet.orchestrator.forecasts.parquet.layout import Part
from sweepfleet.orchestrator.forecasts.rules import Stamp

FILES_AT_ONCE = 8

_FOOTER_BYTES = 2**16


class DataSet(TargetFiles):
    def __init__(self, name: str) -> None:
        super().__init__(name, f"The target {name}")
        self._name, self.threads = name, ThreadPoolExecutor(FILES_AT_ONCE, "sweepfleet-target")

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        self.tidy()

    def parts(self, prefix: str = "") -> list[str]:
        return [name for name in self.names(prefix) if layout.OUR_FILE.fullmatch(name)]

    def dated(self, schema: pa.Schema, prefix: str = "") -> Iterator[tuple[str, str]]:
        """Give each file with its run date."""
        days = {name: layout.day_in_name(name, schema) for name in self.parts(prefix)}
        doubtful = [name for name, day in days.items() if day is None]
        for name, part in zip(doubtful, self.threads.map(self.read_part, doubtful), strict=True):
            days[name] = part.day if part and part.stamps else None
        return ((name, day) for name, day in days.items() if day is not None)

    def read_part(self, name: str) -> Part | None:
        if name.startswith(layout.SINGLES):
            return self.parse(name, found[0]) if (found := self.read(name)) else None
        return self.parse(name, end) if (end := self.footer(name)) is not None else None

    def footer(self, name: str) -> bytes | None:
        end = self.read_end(name, _FOOTER_BYTES)
        while end and len(end) < (size := layout.footer_size(end)) and end.endswith(b"PAR1") and end[:4] != b"PAR1":
            end = self.read_end(name, size)
        return end

    def parse(self, name: str, content: bytes) -> Part:
        with self.parsing(name):
            if "stamps" in (found := layout.about(content)):
                return layout.part_of(found)
            rows = layout.rows_of(content, found["labels"])
            if not rows.num_rows:
                return Part(found["labels"], "", {})
            slot = slot_of(rows.slice(0, 1).to_pylist()[0])
            return Part(found["labels"], slot.day, {slot.series: Stamp(rows.num_rows)})

    @contextmanager
    def parsing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, *CANNOT):
            raise TargetError(
                f"{self._name}/{name} is damaged, or another program has rewritten it. Restore it, or remove it."
            ) from None
