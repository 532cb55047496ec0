"""Matches the table names in a query to the files in a folder."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from sweepfleet.base.errors import did_you_mean
from sweepfleet.cache.sources.base import SourceError
from sweepfleet.cache.sql import Query, bind, parameters, tokens

if TYPE_CHECKING:
    from sqlglot import exp

Use = Literal["any", "key", "sorted"]

_TABLE_FILE = re.compile(r"(.+?)\.(?:(parquet|pq)|(?:csv|tsv)(?:\.gz)?)", re.IGNORECASE)
_READER = re.compile(r"(read_\w+|parquet_scan)\([^)]", re.IGNORECASE)
_DATA_PATH = re.compile(r".+\.(parquet|pq|csv|tsv|txt|json|jsonl|ndjson)(\.gz|\.zst)?|.*[/.].*\*", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    name: str
    path: Path
    files: tuple[Path, ...]
    is_csv: bool


@dataclass(frozen=True)
class Mentions:
    """The names in a query. `paths` are files that it reads by itself, and `path_sql` gives those that it computes."""

    tables: frozenset[str]
    columns: tuple[str, ...]
    paths: tuple[str, ...]
    path_sql: tuple[str, ...]
    uses: tuple[tuple[str, Use], ...] = ()


@lru_cache(maxsize=256)
def mentions(sql: str) -> Mentions:
    import sqlglot
    from sqlglot import exp

    words = [token.text for token in tokens(sql, "duckdb")]
    paths = tuple(word for word in words if _DATA_PATH.fullmatch(word))
    bound, values = bind(Query(sql, dict.fromkeys(parameters(sql), 0)), "duckdb")
    try:
        tree = sqlglot.parse_one(bound, read="duckdb")
    except sqlglot.ParseError:
        # DuckDB knows syntax that sqlglot does not. Any word may then be a table, and any value a path.
        return Mentions(frozenset(map(str.casefold, words)), (), paths, tuple(f"${n + 1}" for n in range(len(values))))
    tables = frozenset(table.name.casefold() for table in tree.find_all(exp.Table))
    readers = [table.this for table in tree.find_all(exp.Table) if _READER.match(table.sql("duckdb"))]
    given = [reader.this if isinstance(reader, exp.ReadCSV) else reader.expressions[0] for reader in readers]
    path_sql = tuple(path.sql("duckdb") for path in given if not path.find(exp.Column) and path.name not in paths)
    return Mentions(tables, tuple(column.name for column in tree.find_all(exp.Column)), paths, path_sql, _uses(tree))


def _uses(tree: "exp.Expr") -> tuple[tuple[str, Use], ...]:
    """Give how columns are used. A key is matched with a bound value or another column. Labels may sort as text."""
    from sqlglot import exp

    def names(nodes: Iterable["exp.Expr"]) -> set[str]:
        found = {column.name for node in nodes for column in node.find_all(exp.Column)}
        return found | {each.this.name for each in tree.find_all(exp.Alias) if each.alias in found and each.this.name}

    matches = tree.find_all(exp.EQ, exp.NullSafeEQ, exp.In)
    keys = names(each for each in matches if each.find(exp.Placeholder) or not each.find(exp.Literal))
    keys |= {name.name for join in tree.find_all(exp.Join) for name in join.args.get("using") or ()}
    labels = names([*tree.find_all(exp.Group), *(each.parent for each in tree.find_all(exp.Distinct) if each.parent)])
    ranked = {
        each.this.name for each in tree.find_all(exp.Ordered, exp.Min, exp.Max) if isinstance(each.this, exp.Column)
    }
    uses: dict[Use, set[str]] = {"any": names([tree]), "key": keys, "sorted": ranked - keys - labels}
    return tuple((name, use) for use, each in uses.items() for name in sorted(each))


def tables_for(folder: Path, sql: str) -> list[Table]:
    """Give the folder's tables that the SQL names."""
    found: dict[str, Table] = {}
    for name, path in _entries(folder):
        if name.casefold() in mentions(sql).tables and (table := _table(name, path)):
            first = found.setdefault(name.casefold(), table)
            if first is not table:
                raise SourceError(
                    f'Both {first.path.name} and {path.name} in {folder} would be the table "{name}". Rename one.'
                )
    return list(found.values())


def unknown_table(folder: Path, name: str) -> SourceError:
    names = [entry for entry, path in _entries(folder) if _table(entry, path)]
    if not names:
        return SourceError(f'There is no table "{name}": {folder} has no Parquet or CSV file. Add {name}.parquet.')
    listed = ", ".join(names[:20]) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")
    return SourceError(f'There is no table "{name}" in {folder}.{did_you_mean(name, names)} Its tables are: {listed}.')


def fingerprint(file: Path) -> tuple[str, int, int, int]:
    try:
        status = file.stat()
    except OSError as error:
        raise SourceError(f"{file} cannot be read: {error.strerror}.") from error
    # `cp -p` and `rsync -t` keep a file's modification time, but nothing can keep the time of its last change.
    return str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _entries(folder: Path) -> list[tuple[str, Path]]:
    try:
        with os.scandir(folder) as listing:
            return sorted(
                (match[1] if match else entry.name, Path(entry.path))
                for entry in listing
                if not entry.name.startswith(".") and ((match := _TABLE_FILE.fullmatch(entry.name)) or entry.is_dir())
            )
    except OSError as error:
        raise SourceError(f"{folder} cannot be read: {error.strerror}.") from error


def _table(name: str, path: Path) -> Table | None:
    if not path.is_dir():
        return Table(name, path, (path,), is_csv=not _is_parquet(path))
    # Spark and its kin keep unfinished work and logs under names that begin so.
    files = tuple(
        file
        for file in sorted(path.rglob("*"))
        if _is_parquet(file)
        and file.is_file()
        and not any(part.startswith(("_", ".")) and "=" not in part for part in file.relative_to(path).parts)
    )
    return Table(name, path, files, is_csv=False) if files else None


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")
