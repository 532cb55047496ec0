"""Finds out, from its syntax, whether training may read `run_date` from `data.params`. In doubt, it may."""

import ast
import dis
import functools
import inspect
import sys
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from sweepfleet.orchestrator.fleet.origins import file_of
from sweepfleet.orchestrator.fleet.syntax import Sources, find_definitions, last_name, nested_code

RUN_DATE = "run_date"

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# These libraries only hand their arguments on to the user's own code.
_CARRIERS = {"ray", "joblib", "sweepfleet", *sys.stdlib_module_names}


@dataclass(frozen=True)
class ParamReads:
    any_param: bool
    run_date: bool


def param_reads(prepare: Any, train: Any, sources: Sources, sourceless: Iterable[types.CodeType]) -> ParamReads:
    """`sources` has been shown all the code of training, but for the `sourceless`, such as a notebook's."""
    flow = _DataFlow(sources)
    data = [_data_parameter(prepare, 0, sources)] if prepare else []
    data.append(_data_parameter(train, 1, sources))
    run_date = flow.may_read_date(data) or any(map(_bytecode_may_read_date, sourceless))
    # Stores hold digests that rest on this wider test, and it errs only towards a refit.
    nodes = [node for statement in sources.statements_in_use() for node in ast.walk(statement)]
    return ParamReads(run_date or not nodes or any(map(_names_params, nodes)), run_date)


def _names_params(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(attr="params", value=owner):
            return last_name(owner) != "self"
        case ast.Call(args=[*_, ast.Constant("params")] | [_, ast.Constant("params"), _]):
            return True
    return False


def _data_parameter(function: Any, position: int, sources: Sources) -> tuple[_Function, str] | None:
    """Give the definition that sweepfleet calls, and its name for the data."""
    if isinstance(function, functools.partial):
        return _data_parameter(function.func, position + len(function.args), sources)
    if inspect.isclass(function):
        return _data_parameter(getattr(function, "setup", None), position + 1, sources)
    if inspect.isfunction(function) and (file := file_of(function)):
        code = function.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        found = find_definitions(sources.tree(file), code.co_name, code.co_firstlineno)
        if len(found) == 1 and isinstance(found[0], _Function) and position < len(names):
            return found[0], "data" if position and "data" in names else names[position]
    return None


class _DataFlow:
    """Follows a value through local variables and into the user's own functions."""

    def __init__(self, sources: Sources) -> None:
        self._parents = {
            child: parent for top in sources.shown for parent in ast.walk(top) for child in ast.iter_child_nodes(parent)
        }
        self._functions: dict[str, list[ast.AST]] = defaultdict(list)
        self._loads: dict[tuple[ast.AST, str], list[ast.expr]] = defaultdict(list)
        self._bindings: dict[str, list[ast.AST]] = defaultdict(list)
        self._libraries = {
            name for name, full in sources.libraries().items() if full.partition(".")[0] not in _CARRIERS
        }
        self._is_dynamic = False
        for node in {*self._parents, *sources.shown}:
            match node:
                case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                    self._functions[name].append(node)
                case ast.Name(id=name, ctx=ast.Load()):
                    self._is_dynamic |= name in ("locals", "eval", "exec")
                    for scope in self._scopes(node):
                        self._loads[scope, name].append(node)
                case ast.Name(id=name) | ast.arg(arg=name):
                    self._bindings[name].append(self._parents[node])
                case ast.Global(names=names) | ast.Nonlocal(names=names):
                    for name in names:
                        self._bindings[name].append(node)

    def may_read_date(self, data: Iterable[tuple[_Function, str] | None]) -> bool:
        parameters = list(data)
        pending = [use for each in parameters if each for use in self._loads[each]]
        escapes = self._is_dynamic or None in parameters
        params: list[ast.expr] = []
        while pending:
            uses, pending = list(self._uses(pending)), []
            for use, parent in uses:
                match parent:
                    case (
                        ast.Attribute(attr=name) | ast.Call(func=ast.Name("getattr"), args=[_, ast.Constant(name), *_])
                    ):
                        if str(name).startswith("_"):
                            return True
                        params += [parent] if name == "params" else []
                        # The model of a final fit has params too.
                        pending += [parent] if name == "final" else []
                    case ast.Call(func=callee) if last_name(callee) in ("getattr", "vars") or self._is_library(callee):
                        return True
                    case ast.If() | ast.Compare() | ast.UnaryOp():
                        pass
                    case ast.IfExp(test=test) if test is use:
                        pass
                    case _:
                        escapes = True
        if escapes:
            params += [node for node in self._parents if isinstance(node, ast.expr) and _names_params(node)]
        return not all(self._takes_another_param(*each) for each in self._uses(params))

    def _takes_another_param(self, use: ast.expr, parent: ast.AST) -> bool:
        match parent, self._parents.get(parent):
            case (
                (ast.Subscript(slice=key), _)
                | (ast.Compare(left=key, ops=[ast.In() | ast.NotIn()]), _)
                | (ast.Attribute(attr="get" | "pop"), ast.Call(args=[key, *_]))
            ):
                values = [key]
                if isinstance(key, ast.Name):
                    values = [each.value if isinstance(each, ast.Assign) else key for each in self._bindings[key.id]]
                return bool(values) and all(
                    isinstance(each, ast.Constant) and each.value != RUN_DATE for each in values
                )
        return False

    def _uses(self, values: Iterable[ast.expr]) -> Iterator[tuple[ast.expr, ast.AST]]:
        """Give each place where one of the values is not simply handed on, with the node around it."""
        pending = list(values)
        seen: set[tuple[ast.AST, str]] = set()
        while pending:
            parent = self._parents[value := pending.pop()]
            call = self._parents[parent] if isinstance(parent, ast.keyword) else parent
            if (variables := self._receivers(value, parent, call)) is None:
                yield value, call
                continue
            pending += [use for each in set(variables) - seen for use in self._loads[each]]
            seen.update(variables)

    def _receivers(self, value: ast.expr, parent: ast.AST, call: ast.AST) -> list[tuple[ast.AST, str]] | None:
        match call:
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
                is_shared = any(isinstance(each, ast.Global | ast.Nonlocal) for each in self._bindings[name])
                scope = next(self._scopes(call), None)
                return None if is_shared or scope is None else [(scope, name)]
            case ast.Call(func=ast.Name(name), args=given) if (
                name not in self._libraries and name not in self._bindings
            ):
                found = []
                for function in self._functions[name]:
                    assert isinstance(function, _Function)
                    names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
                    if isinstance(parent, ast.keyword):
                        to = (
                            parent.arg
                            if parent.arg in (*names, *(each.arg for each in function.args.kwonlyargs))
                            else None
                        )
                    else:
                        is_plain = not any(isinstance(each, ast.Starred) for each in given)
                        to = dict(zip(given, names, strict=False)).get(value) if is_plain else None
                    if to is None or getattr(function, "decorator_list", None):
                        return None
                    found.append((function, to))
                return list(found) or None
        return None

    def _is_library(self, callee: ast.AST, *, follow: bool = True) -> bool:
        """Tell `library.fit`, and `model.fit` after `model = library.Model()`."""
        while isinstance(callee, ast.Attribute | ast.Call):
            callee = callee.func if isinstance(callee, ast.Call) else callee.value
        made = (each.value for each in self._bindings.get(last_name(callee), ()) if isinstance(each, ast.Assign))
        return last_name(callee) in self._libraries or (
            follow and any(self._is_library(each, follow=False) for each in made)
        )

    def _scopes(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            if isinstance(node := self._parents[node], _Function):
                yield node


def _bytecode_may_read_date(code: types.CodeType) -> bool:
    """Only `.params["name"]` and `.params.get("name")` are known to read another param."""
    for each in nested_code(code):
        steps = list(dis.get_instructions(each))
        for at in (at for at, step in enumerate(steps) if step.argval == "params" and "FAST" not in step.opname):
            key, after = steps[at + 1 : at + 3] if at + 3 <= len(steps) else (steps[at], steps[at])
            key, is_taken = (after, True) if key.argval == "get" else (key, after.opname == "BINARY_SUBSCR")
            if not (is_taken and key.opname == "LOAD_CONST" and key.argval != RUN_DATE):
                return True
    return False
