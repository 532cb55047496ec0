"""Finds the modules and classes of libraries that the user's code could patch, as by `nn.Linear.forward = mine`.

Comparing all that a host has imported would take tens of milliseconds after each task, so names narrow it down.
"""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from sweepfleet.orchestrator.fleet.origins import file_of, is_own
from sweepfleet.orchestrator.fleet.syntax import Sources, nested_code, operands


@dataclass(frozen=True)
class CodeNames:
    """The names in the user's code, and those of them that it may assign to as attributes."""

    used: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()

    @classmethod
    def of(cls, shipped: Sequence[Any], import_paths: Sequence[Path]) -> "CodeNames":
        """`shipped` are the objects in a pickle of the code."""
        sources = Sources(import_paths)
        files = {file for each in shipped if is_own(each) and (file := file_of(each))}
        files.update(*(sources.imported(file, [sources.tree(file)]) for file in files))
        codes = [each for each in shipped if type(each) is CodeType]
        for file in files:
            with suppress(SyntaxError):
                codes.append(compile(file.read_bytes(), file, "exec", dont_inherit=True))
        used, assigned = _words(each for each in shipped if type(each) is str), set()
        for code in codes:
            names = {name for each in nested_code(code) for name in each.co_names}
            texts = _words(text for each in nested_code(code) for text in each.co_consts if type(text) is str)
            used |= _words(names) | texts
            assigned |= operands(code, "STORE_ATTR", "DELETE_ATTR") | (texts if "setattr" in names else set())
        return cls(frozenset(used), frozenset(assigned))

    def owners(self) -> Iterator[Any]:
        """Give the imported modules of libraries, and their classes, that these names lead to."""
        pending = [each for name, each in list(sys.modules.items()) if self.used.issuperset(name.split("."))]
        seen = set()
        while pending:
            owner = pending.pop()
            if _has_members(owner) and id(owner) not in seen and not is_own(owner):
                seen.add(id(owner))
                yield owner
                pending += self.members(owner).values()

    def members(self, owner: Any) -> dict[str, Any]:
        members = vars(owner)
        return {name: members[name] for name in members.keys() & self.used}

    def is_patch(self, name: str, value: object) -> bool:
        """A library may change its own members, and rely on that."""
        return (name in self.assigned and not inspect.ismodule(value)) or is_own(value)


def _words(texts: Iterable[str]) -> set[str]:
    return {word for text in texts if re.fullmatch(r"[\w.]+", text) for word in text.split(".")}


def _has_members(value: object) -> bool:
    """Unlike `isinstance`, this does not wake a lazy object."""
    return issubclass(type(value), type | type(sys))
