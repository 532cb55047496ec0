"""The settings of a process and of its libraries that a task may change, and how each is put back."""

import decimal
import gc
import locale
import logging
import multiprocessing
import operator
import os
import random
import resource
import secrets
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sweepfleet.orchestrator.lanes.patches import CodeNames

_ABSENT: Any = object()
_NEW_LOGGER: Any = (logging.NOTSET, [], [], True, False)
_SIGNALS = (signal.SIGALRM, signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

Values = dict[Any, Any]
_Pair = tuple[Callable[[Any], Any], Callable[[Any, Any], object]]


@dataclass(frozen=True, eq=False)
class _SettingGroup:
    """Settings by key, which exist once `module` is imported. One that is `read` no more is written as `_ABSENT`."""

    module: str
    read: Callable[[Any], Values]
    write: Callable[[Any, Any, Any], object]


class ProcessSettings:
    """Remembers the settings as they are when it is made."""

    def __init__(self, names: CodeNames) -> None:
        self._names, self._groups = names, list(_GROUPS)
        self._owners: set[int] = set()
        self._watch_libraries()
        self._first = dict(self._read())

    @contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """What a library sets up as it is imported must stay, since it is not imported twice."""
        before = dict(self._read())
        try:
            yield
        finally:
            self._watch_libraries()
            for group, values in self._read():
                earlier, first = before.get(group, {}), self._first.setdefault(group, {})
                # A setting that the task had changed before the import would take that change along.
                first |= {
                    key: value
                    for key, value in values.items()
                    if not _differ(earlier.get(key, _ABSENT), first.get(key, _ABSENT))
                }

    def restore(self) -> bool:
        """Returns whether every setting could be put back."""
        try:
            for group, values in self._read():
                if _differ(first := self._first.setdefault(group, values), values):
                    _put_back(group, first)
            time.tzset()
            if torch := sys.modules.get("torch"):
                # Each thread has its own number, so this one cannot see what a trial's has left for the next.
                torch.set_num_threads(self._first[_TORCH]["threads"])
        except Exception:
            return False
        return True

    def _watch_libraries(self) -> None:
        new = {id(each): each for each in self._names.owners() if id(each) not in self._owners}
        self._owners |= new.keys()
        self._groups += [_members(each, self._names) for each in new.values()]

    def _read(self) -> Iterator[tuple[_SettingGroup, Values]]:
        for group in self._groups:
            if module := sys.modules.get(group.module):
                # An older release lacks some settings, and so does a module that another thread is still importing.
                with suppress(AttributeError):
                    yield group, group.read(module)


def reset_libraries() -> None:
    """Seed the generators anew, as a new process does, and drop what libraries keep of the last task."""
    # Without a seed, these two take several times as long.
    random.seed(secrets.randbits(128))
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(sys.modules["numpy"].frombuffer(secrets.token_bytes(16), "uint32"))
    for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):
        signal.setitimer(timer, 0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.set_flush_denormal(False)
        if torch.cuda.is_initialized():
            torch.cuda.seed_all()
    if "torch._dynamo" in sys.modules:
        # After eight compilations of one function in a process, torch runs it uncompiled.
        sys.modules["torch"].compiler.reset()
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


def _put_back(group: _SettingGroup, first: Values) -> None:
    module = sys.modules[group.module]
    values = group.read(module)
    for key in first | values:
        if _differ(wanted := first.get(key, _ABSENT), values.get(key, _ABSENT)):
            group.write(module, key, wanted)
            # A setting may follow an earlier one, for as long as it is not written itself.
            values = group.read(module)


def _differ(one: Any, other: Any) -> bool:
    try:
        return one is not other and bool(one != other)
    except Exception:
        return True


def _pairs(module: str, **pairs: _Pair) -> _SettingGroup:
    """Make a group from a getter and a setter for each key. Both are given the module."""
    return _SettingGroup(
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


def _mapping(module: str, name: str, copy: Callable[[Any], Values] = dict) -> _SettingGroup:
    def write(module: Any, key: Any, value: Any) -> None:
        if value is _ABSENT:
            del getattr(module, name)[key]
        else:
            getattr(module, name)[key] = value

    return _SettingGroup(module, lambda module: copy(getattr(module, name)), write)


def _attributes(module: str, *paths: str) -> _SettingGroup:
    return _pairs(module, **{path: _attribute(path) for path in paths})


def _members(owner: Any, names: CodeNames) -> _SettingGroup:
    members = vars(owner)

    # Looking for each name takes long. The names are the same for as long as their number and the newest are.
    @lru_cache(1)
    def present(_count: int, _newest: str | None) -> tuple[str, ...]:
        return tuple(names.members(owner))

    def read(_: object) -> Values:
        try:
            newest = next(reversed(members), None)
        except RuntimeError:
            # Another thread has just added a name.
            return names.members(owner)
        return {name: members.get(name, _ABSENT) for name in present(len(members), newest)}

    def write(_: object, name: str, value: Any) -> None:
        if names.is_patch(name, vars(owner).get(name)):
            delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)

    return _SettingGroup("sys", read, write)


def _decimal_context(get: Callable[[], decimal.Context]) -> _SettingGroup:
    def read(_: object) -> Values:
        context, names = get(), ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
        return {name: getattr(context, name) for name in names} | {
            name: dict(getattr(context, name)) for name in ("traps", "flags")
        }

    return _SettingGroup("decimal", read, lambda _, key, to: setattr(get(), key, to))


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
)
_TORCH_BACKENDS = (
    *(f"cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(f"cuda.matmul.allow_{name}" for name in ("tf32", "fp16_reduced_precision_reduction")),
    *("cuda.matmul.allow_bf16_reduced_precision_reduction", "mkldnn.enabled", "mkldnn.deterministic"),
)
_OPERATIONS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
_LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE)
_GROUPS = (
    # First, since all else relies on them.
    _mapping("builtins", "__dict__"),
    _mapping("os", "environ"),
    _SettingGroup(
        "resource",
        lambda _: {each: resource.getrlimit(each) for each in _LIMITS},
        lambda _, *to: resource.setrlimit(*to),
    ),
    _pairs("os", cpus=(lambda _: os.sched_getaffinity(0), lambda _, to: os.sched_setaffinity(0, to))),
    # Only root may take this back, and so the host is replaced.
    _pairs("os", niceness=(lambda _: os.nice(0), lambda _, to: os.setpriority(os.PRIO_PROCESS, 0, to))),
    _pairs(
        "locale", all=(lambda _: locale.setlocale(locale.LC_ALL), lambda _, to: locale.setlocale(locale.LC_ALL, to))
    ),
    _decimal_context(decimal.getcontext),
    # A new thread, such as a trial's, starts from this one.
    _decimal_context(lambda: decimal.DefaultContext),
    _pairs("calendar", first_day=_called("firstweekday", "setfirstweekday")),
    _pairs("csv", field_size=_called("field_size_limit", "field_size_limit")),
    _pairs("os", folder=_called("getcwd", "chdir"), umask=(_umask, lambda _, to: os.umask(to))),
    _pairs(
        "sys",
        path=_list("path"),
        argv=_list("argv"),
        recursion=_called("getrecursionlimit", "setrecursionlimit"),
        switching=_called("getswitchinterval", "setswitchinterval"),
        digits=_called("get_int_max_str_digits", "set_int_max_str_digits"),
        **{name: _attribute(name) for name in ("stdin", "stdout", "stderr", "excepthook")},
    ),
    _SettingGroup(
        "signal", lambda _: {each: signal.getsignal(each) for each in _SIGNALS}, lambda _, *to: signal.signal(*to)
    ),
    _pairs(
        "gc",
        enabled=(lambda _: gc.isenabled(), lambda _, to: gc.enable() if to else gc.disable()),
        thresholds=(lambda _: gc.get_threshold(), lambda _, to: gc.set_threshold(*to)),
    ),
    _pairs("socket", timeout=_called("getdefaulttimeout", "setdefaulttimeout")),
    _pairs(
        "multiprocessing",
        start=(
            lambda _: multiprocessing.get_start_method(allow_none=True),
            lambda _, to: multiprocessing.set_start_method(to, force=True),
        ),
    ),
    _SettingGroup("logging", _read_loggers, _write_logger),
    _pairs("logging", disabled=(lambda _: logging.root.manager.disable, lambda _, to: logging.disable(to))),
    _pairs("warnings", filters=(lambda _: list(warnings.filters), _write_filters)),
    _SettingGroup("numpy", lambda numpy: numpy.geterr(), lambda numpy, key, to: numpy.seterr(**{key: to})),
    _pairs("numpy", printing=(lambda np: np.get_printoptions(), lambda np, to: np.set_printoptions(**to))),
    _pairs("pyarrow", threads=_called("cpu_count", "set_cpu_count")),
    # Reading the backend in the usual way would choose one.
    _mapping("matplotlib", "rcParams", lambda params: {**dict(dict.items(params)), "backend": None}),
    _SettingGroup(
        "pandas", lambda pandas: dict(_flat(pandas.options.d)), lambda pandas, *option: pandas.set_option(*option)
    ),
    _SettingGroup(
        "sklearn", lambda sklearn: sklearn.get_config(), lambda sklearn, key, to: sklearn.set_config(**{key: to})
    ),
    # Torch's precision has three levels of settings. Each overwrites, or shows through, the ones below it.
    _attributes("torch.backends", "fp32_precision", "cudnn.fp32_precision", "mkldnn.fp32_precision"),
    _TORCH,
    _attributes("torch.backends", *_TORCH_BACKENDS),
    _attributes("torch.backends", *(f"{each}.fp32_precision" for each in _OPERATIONS)),
    _pairs(
        "torch.backends.cuda",
        **{
            name: _called(f"{name}_sdp_enabled", f"enable_{name}_sdp")
            for name in ("flash", "mem_efficient", "math", "cudnn")
        },
    ),
    _pairs("torch.multiprocessing", sharing=_called("get_sharing_strategy", "set_sharing_strategy")),
)
