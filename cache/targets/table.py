"""What the targets do alike: they agree on columns, fit forecasts to them, and keep a bad one from the others."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import pyarrow as pa

from sweepfleet.cache.targets.base import Forecast, Labels, UnfitError
from sweepfleet.cache.targets.columns import Columns, Fitted, first_schema, label_schema, own_rows


class TableTarget(ABC):
    """A target whose columns are fixed by the first forecast with rows, from whichever batch that comes."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._labels = pa.schema([])
        self._columns: Columns | None = None

    def check(self, labels: Sequence[Labels]) -> None:
        self._labels = label_schema(labels)
        self._columns = self._find_columns()
        if self._columns and labels:
            self._columns.check(self._labels.names, labels)
        self._try_writing()

    def replace(self, forecasts: Sequence[Forecast]) -> list[str | None]:
        problems: list[str | None] = [None] * len(forecasts)
        fitted: dict[int, Fitted] = {}
        self._columns = self._columns or self._rivals_columns()
        for place, forecast in enumerate(forecasts):
            try:
                if not self._columns and forecast.rows.num_rows:
                    self._create(forecast, forecasts)
                if self._columns:
                    fitted[place] = self._columns.fit(forecast)
                else:
                    # There are no rows to write, and none to take away.
                    own_rows(forecast)
            except UnfitError as error:
                problems[place] = str(error)
        if self._columns and fitted:
            latest = {each.identity(): each for each in fitted.values()}
            outcomes = dict(zip(latest, self._write(self._columns, list(latest.values())), strict=True))
            for place, each in fitted.items():
                problems[place] = outcomes[each.identity()]
        return problems

    @abstractmethod
    def close(self) -> None: ...

    def _create(self, forecast: Forecast, siblings: Sequence[Forecast]) -> None:
        schema = first_schema(self._labels, forecast, siblings)
        # A forecast that fails must not fix the columns.
        Columns(self.name, schema, self._labels.names).fit(forecast)
        self._offer_columns(schema)
        self._columns = self._rivals_columns()
        if not self._columns:
            raise UnfitError(f"{self.name} was removed while it was being made. Run again.")

    def _rivals_columns(self) -> Columns | None:
        """Give the columns that this batch or another has made since `check`."""
        if columns := self._find_columns():
            columns.check(self._labels.names, [])
        return columns

    @abstractmethod
    def _find_columns(self) -> Columns | None:
        """Read the target's columns. A new target has none."""

    @abstractmethod
    def _offer_columns(self, schema: pa.Schema) -> None:
        """Give the target these columns, unless another batch was first."""

    @abstractmethod
    def _try_writing(self) -> None:
        """Do what a write does, and change no row."""

    @abstractmethod
    def _write(self, columns: Columns, forecasts: Sequence[Fitted]) -> list[str | None]:
        """Replace the rows of forecasts that all have different labels."""
