"""Digests of what training takes from outside the project: environment variables, and the user's own libraries."""

import ast
import importlib.util
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from sweepfleet.base.values import key_of
from sweepfleet.orchestrator.fleet.origins import recorded_files
from sweepfleet.orchestrator.fleet.syntax import Sources, last_name

# A secret changes no result, and its digest must not be stored.
_SECRET = re.compile(r"secret|credential|passw|token(?!iz)|(^|_)(key|pwd|auth)($|_)|apikey", re.IGNORECASE)


def outside_parts(sources: Sources) -> dict[str, str]:
    values = {
        name: os.environ.get(name) for top in sources.shown for name in _variables(top) if not _SECRET.search(name)
    }
    # A path or an address differs from one machine to the next, and a URL may hold a password.
    parts = {f"${name}": key_of(value) for name, value in sorted(values.items()) if value and "/" not in value}
    for package in sorted({each.partition(".")[0] for each in sources.libraries().values()} - {"sweepfleet"}):
        if digest := _built_from_source(package):
            parts[f"the library {package}"] = digest
    return parts


def _variables(node: ast.AST) -> Iterator[str]:
    """Name those that are read at import. A function reads its node's variables, which this process cannot know."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
            yield from _variables(node.args)
            return
        case (
            ast.Subscript(value=owner, slice=ast.Constant(str(name)), ctx=ast.Load())
            | ast.Call(func=ast.Attribute(value=owner, attr="get") | owner, args=[ast.Constant(str(name)), *_])
        ) if last_name(owner) in ("environ", "getenv"):
            yield name
    for child in ast.iter_child_nodes(node):
        yield from _variables(child)


def _built_from_source(package: str) -> str | None:
    """Give a digest of a package that was installed from a folder or a repository, as by `pip install .`."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    if not (spec and (place := next(iter(spec.submodule_search_locations or ()), spec.origin))):
        return None
    for origin in Path(place).parent.glob("*.dist-info/direct_url.json"):
        is_conda = b"conda" in b"".join(each.read_bytes() for each in origin.parent.glob("INSTALLER"))
        if not is_conda and json.loads(origin.read_bytes()).keys() & {"dir_info", "vcs_info"}:
            files = recorded_files(origin.parent).items()
            if own := sorted(each for each in files if each[0].split("/")[0] == Path(place).name and each[1]):
                return key_of(own)
    return None
