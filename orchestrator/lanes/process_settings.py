"""The settings of a process and of its libraries that a task may change, and how each is put back."""

import gc
import logging
import multiprocessing
import operator
import os
import random
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from sweepfleet.orchestrator.fleet.origins import is_own

_ABSENT: Any = object()
_NEW_LOGGER: Any = (logging.NOTSET, [], [], True, False)
_SIGNALS = (signal.SIGALRM, signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

Values = dict[Any, Any]
_Pair = tuple[Callable[[Any], Any], Callable[[Any, Any], object]]


@dataclass(frozen=True)
class _Group:
    """Settings by key, which exist once `module` is imported. One that is `read` no more is written as `_ABSENT`."""

    module: str
    read: Callable[[Any], Values]
    write: Callable[[Any, Any, Any], object]


class ProcessSettings:
    """Remembers the settings as they are when it is made."""

    def __init__(self) -> None:
        self._first = _read()
        self._modules: dict[str, dict[str, Any]] = {}
        self._note_modules()

    @contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """What a library sets up as it is imported must stay, since it is not imported twice."""
        before = _read()
        try:
            yield
        finally:
            for group, values in _read().items():
                earlier, first = before.get(group, {}), self._first.setdefault(group, {})
                # A setting that the task had changed before the import would take that change along.
                first |= {
                    key: value
                    for key, value in values.items()
                    if not _differ(earlier.get(key, _ABSENT), first.get(key, _ABSENT))
                }
            self._note_modules()

    def restore(self) -> bool:
        """Returns whether every setting could be put back."""
        try:
            for group, values in _read().items():
                first = self._first.setdefault(group, values)
                for key in first.keys() | values.keys() if _differ(first, values) else ():
                    if _differ(wanted := first.get(key, _ABSENT), values.get(key, _ABSENT)):
                        group.write(sys.modules[group.module], key, wanted)
            self._unpatch_modules()
            if torch := sys.modules.get("torch"):
                # Each thread has its own number, so this one cannot see what a trial's has left for the next.
                torch.set_num_threads(self._first[_TORCH]["threads"])
        except Exception:
            return False
        return True

    def _note_modules(self) -> None:
        for name, module in list(sys.modules.items()):
            # Comparing every module after each task would cost milliseconds.
            is_watched = name == "builtins" or not ("." in name or name[:1] == "_" or name in sys.stdlib_module_names)
            if is_watched and name not in self._modules and hasattr(module, "__dict__") and not is_own(module):
                self._modules[name] = dict(vars(module))

    def _unpatch_modules(self) -> None:
        """Take the user's functions and classes out of libraries, as after `torch.save = mine`."""
        for name, first in self._modules.items():
            now = getattr(sys.modules.get(name), "__dict__", first)
            if _differ(first, now):
                for key in [key for key, value in now.items() if value is not first.get(key) and is_own(value)]:
                    if key in first:
                        now[key] = first[key]
                    else:
                        del now[key]
                self._modules[name] = dict(now)


def reset_libraries() -> None:
    """Seed the generators anew, as a new process does, and drop what libraries keep of the last task."""
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        if torch.cuda.is_initialized():
            torch.cuda.seed_all()
    if "torch._dynamo" in sys.modules:
        # After eight compilations of one function in a process, torch runs it uncompiled.
        sys.modules["torch"].compiler.reset()
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


def _read() -> dict[_Group, Values]:
    found = {}
    for group in _GROUPS:
        if module := sys.modules.get(group.module):
            # A module that another thread is still importing lacks some of its attributes.
            with suppress(AttributeError):
                found[group] = group.read(module)
    return found


def _differ(one: Any, other: Any) -> bool:
    try:
        return one is not other and bool(one != other)
    except Exception:
        return True


def _pairs(module: str, **pairs: _Pair) -> _Group:
    """Make a group from a getter and a setter for each key. Both are given the module."""
    return _Group(
        module,
        lambda module: {key: _tried(get, module) for key, (get, _) in pairs.items()},
        lambda module, key, value: pairs[key][1](module, value),
    )


def _tried(get: Callable[[Any], Any], module: Any) -> Any:
    """The working folder may be gone, and torch may refuse to give a precision that was set another way."""
    try:
        return get(module)
    except (OSError, RuntimeError, ImportError):
        return _ABSENT


def _called(getter: str, setter: str) -> _Pair:
    return operator.methodcaller(getter), lambda module, to: getattr(module, setter)(to)


def _attribute(path: str) -> _Pair:
    owner, _, name = path.rpartition(".")
    return operator.attrgetter(path), lambda module, to: setattr(
        operator.attrgetter(owner)(module) if owner else module, name, to
    )


def _list(name: str) -> _Pair:
    return lambda module: list(getattr(module, name)), lambda module, to: getattr(module, name).__setitem__(
        slice(None), to
    )


def _write_variable(_: object, name: str, value: str) -> None:
    if value is _ABSENT:
        del os.environ[name]
    else:
        os.environ[name] = value


def _umask(_: object) -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def _read_loggers(_: object) -> Values:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        each: (each.level, [*each.handlers], [*each.filters], each.propagate, each.disabled)
        for each in loggers
        if isinstance(each, logging.Logger)
        and (each.level or each.handlers or each.filters or each.disabled or not each.propagate)
    }


def _write_logger(_: object, logger: logging.Logger, value: Any) -> None:
    level, handlers, filters, logger.propagate, logger.disabled = _NEW_LOGGER if value is _ABSENT else value
    added = [each for each in logger.handlers if each not in handlers]
    logger.handlers, logger.filters = [*handlers], [*filters]
    logger.setLevel(level)
    for handler in added:
        handler.close()


def _write_filters(_: object, filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def _flat(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in options.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


_TORCH = _pairs(
    "torch",
    dtype=_called("get_default_dtype", "set_default_dtype"),
    device=(
        lambda torch: str(torch.get_default_device()),
        lambda torch, to: torch.set_default_device(None if to == "cpu" else to),
    ),
    threads=_called("get_num_threads", "set_num_threads"),
    # Torch refuses to set this twice, and so the host is replaced.
    interop_threads=_called("get_num_interop_threads", "set_num_interop_threads"),
    gradients=_called("is_grad_enabled", "set_grad_enabled"),
    anomalies=_called("is_anomaly_enabled", "set_anomaly_enabled"),
    deterministic=(
        lambda torch: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        lambda torch, to: torch.use_deterministic_algorithms(to[0], warn_only=to[1]),
    ),
    precision=_called("get_float32_matmul_precision", "set_float32_matmul_precision"),
    **{f"cudnn_{name}": _attribute(f"backends.cudnn.{name}") for name in ("benchmark", "deterministic", "allow_tf32")},
)
_GROUPS = (
    _Group("os", lambda _: dict(os.environ), _write_variable),
    _pairs("os", folder=_called("getcwd", "chdir"), umask=(_umask, lambda _, to: os.umask(to))),
    _pairs(
        "sys",
        path=_list("path"),
        argv=_list("argv"),
        recursion=_called("getrecursionlimit", "setrecursionlimit"),
        **{name: _attribute(name) for name in ("stdin", "stdout", "stderr", "excepthook")},
    ),
    _Group("signal", lambda _: {each: signal.getsignal(each) for each in _SIGNALS}, lambda _, *to: signal.signal(*to)),
    _pairs("gc", enabled=(lambda _: gc.isenabled(), lambda _, to: gc.enable() if to else gc.disable())),
    _pairs("socket", timeout=_called("getdefaulttimeout", "setdefaulttimeout")),
    _pairs(
        "multiprocessing",
        start=(
            lambda _: multiprocessing.get_start_method(allow_none=True),
            lambda _, to: multiprocessing.set_start_method(to, force=True),
        ),
    ),
    _Group("logging", _read_loggers, _write_logger),
    _pairs("logging", disabled=(lambda _: logging.root.manager.disable, lambda _, to: logging.disable(to))),
    _pairs("warnings", filters=(lambda _: list(warnings.filters), _write_filters)),
    _Group("numpy", lambda numpy: numpy.geterr(), lambda numpy, key, to: numpy.seterr(**{key: to})),
    _Group("pandas", lambda pandas: dict(_flat(pandas.options.d)), lambda pandas, *option: pandas.set_option(*option)),
    _Group("sklearn", lambda sklearn: sklearn.get_config(), lambda sklearn, key, to: sklearn.set_config(**{key: to})),
    _TORCH,
)
