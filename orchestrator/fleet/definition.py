"""The fleet: one model family, as its user declares it."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Any, Literal

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import parse_duration
from sweepfleet.orchestrator.fleet.actuals import Actuals
from sweepfleet.orchestrator.fleet.checks import Checks
from sweepfleet.orchestrator.fleet.resources import Resources, require_count

MAX_TRIALS = 10_000

Duration = str | float | timedelta


@dataclass(frozen=True)
class Fleet:
    """A query, its subsets, a training function and a search space. Making one does no I/O.

    Args:
        name: Names the fleet in the store and in Prefect.
        query: The SQL for one subset's rows. Each `:name` is bound to a subset key or to one of `params`.
        subsets: A list of dicts, or SQL that gives one row per subset. None gives one pooled model.
        train: `train(config, data)`, or a `tune.Trainable` class with `setup(self, config, data)`.
        space: A Tune search space.
        metric: The reported value that scores a trial.
        mode: Whether a low or a high score is good.
        prepare: `prepare(data)`, run once per snapshot. Trials get its value as `data.prepared`.
        trials: Trials per sweep.
        resources: What a trial needs, and how many run at once.
        search: "ax", "optuna", "random", "grid", or a function that makes a Tune searcher. "ax" is Ax's default method
            in our own code, and does not run Ax.
        scheduler: "asha", or a function that makes a Tune scheduler.
        stop: A stop rule, as in Tune's `RunConfig`.
        patience: End a sweep after so many trials in a row without a better score.
        callbacks: A function that makes a list of Tune callbacks for one sweep. It may take the sweep as an argument.
        params: Defaults for the `:name` values that are not subset keys, and other values for `data.params`.
        trial_timeout: Fail a trial that runs longer than this.
        prepare_timeout: Limits `prepare`, `evaluate` and `predict`. With `trial_timeout` there is a default.
        checkpoint_every: How often a running trial's checkpoint is copied to the store.
        max_age: How long a snapshot is used without asking the source. By default, each batch asks.
        watermark: Cheap SQL whose result changes whenever a subset's rows do.
        warm_start: Begin each sweep with what did well in earlier ones.
        seed: Seeds the search.
        version: Stands for the code of `train` and `prepare` when deciding what to train again.
        retune: The longest between two sweeps of a subset, such as "28d", or "never". New rows get a refit meanwhile.
        retune_if_worse: Sweep a subset whose refit is worse than its recent scores by this fraction.
        final_fit: Call `train` once more with the winning config and `data.final`, and keep that model.
        keep: How many of a subset's models `gc` keeps.
        promote: Whether a new model serves: "always", "guarded", "manual", or `promote(candidate, serving)`.
        tolerance: Under "guarded", the fraction by which a new model may be worse than the serving one.
        evaluate: `evaluate(model, data)` gives a stored model's score on tonight's rows.
        predict: `predict(model, data)` gives a subset's forecast, as an Arrow table or a pandas or polars frame.
        predict_query: The SQL for the rows that `predict` is given. By default it is `query`.
        fallback: `fallback(data)` gives the forecast of a subset that has no serving model.
        scan: SQL that gives every subset's rows, with their keys. It serves if no such query can be derived.
        predict_scan: The same for `predict_query`.
        tables: Further queries by name, for `data.table(name)`.
        actuals: What really happened, as `sf.Actuals(...)`. Each batch scores the fleet's forecasts against it.
        checks: What the rows and the forecasts must pass before anything is promoted or written.
    """

    name: str
    _: KW_ONLY
    query: str
    subsets: str | Sequence[Mapping[str, Any]] | None
    train: Callable[..., Any]
    space: Mapping[str, Any]
    metric: str
    mode: Literal["min", "max"] = "min"
    prepare: Callable[..., Any] | None = None
    trials: int = 20
    resources: Resources = field(default_factory=Resources)
    search: str | Callable[[], Any] = "ax"
    scheduler: str | Callable[[], Any] | None = None
    stop: Any = None
    patience: int | None = None
    callbacks: Callable[..., Sequence[Any]] | None = None
    params: Mapping[str, Any] | None = None
    trial_timeout: Duration | None = None
    checkpoint_every: Duration = "5m"
    max_age: Duration | None = None
    watermark: str | None = None
    warm_start: bool = True
    seed: int = 0
    version: str | int | None = None
    prepare_timeout: Duration | None = None
    retune: Duration | None = None
    retune_if_worse: float | None = None
    final_fit: bool = False
    keep: int | None = None
    promote: Literal["always", "guarded", "manual"] | Callable[..., Any] = "always"
    tolerance: float = 0.1
    evaluate: Callable[..., Any] | None = None
    predict: Callable[..., Any] | None = None
    predict_query: str | None = None
    fallback: Callable[..., Any] | None = None
    scan: str | None = None
    predict_scan: str | None = None
    tables: Mapping[str, str] | None = None
    actuals: Actuals | None = None
    checks: Checks = field(default_factory=Checks)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_module", _calling_module())
        check_name(self.name)
        self._require("query", _is_sql(self.query), "the SQL for one subset")
        are_subsets = isinstance(self.subsets, str | list | tuple | None)
        self._require("subsets", are_subsets, "a list of dicts, or SQL, or None for one pooled model")
        self._require(
            "train",
            _is_trainable(self.train),
            "a function train(config, data), or a tune.Trainable class with setup(self, config, data)",
        )
        self._require("prepare", self.prepare is None or _takes(self.prepare, 1), "a function prepare(data)")
        self._require("space", isinstance(self.space, Mapping), 'a dict, such as {"lr": tune.uniform(0, 1)}')
        self._require("metric", isinstance(self.metric, str) and self.metric, "the name of a value that trials report")
        self._require("mode", self.mode in ("min", "max"), '"min" or "max"')
        self._require("resources", isinstance(self.resources, Resources), "sf.Resources(...)")
        self._require("checks", isinstance(self.checks, Checks), "sf.Checks(...), in which None switches a check off")
        makes_callbacks = self.callbacks is None or _takes(self.callbacks, 0) or _takes(self.callbacks, 1)
        self._require("callbacks", makes_callbacks, "lambda: [MyCallback()], or lambda sweep: [MyCallback(sweep)]")
        self._require("params", isinstance(self.params, Mapping | None), "a dict")
        self._require("watermark", isinstance(self.watermark, str | None), "SQL")
        self._require("seed", isinstance(self.seed, int), "a whole number")
        self._require("version", isinstance(self.version, str | int | None), "text or a number")
        require_count(self.trials, "trials")
        self._require("trials", self.trials <= MAX_TRIALS, f"at most {MAX_TRIALS:,}")
        if self.patience is not None:
            require_count(self.patience, "patience")
        parse_duration(self.checkpoint_every, "checkpoint_every")
        if self.max_age is not None:
            parse_duration(self.max_age, "max_age")
        for name in ("trial_timeout", "prepare_timeout"):
            if (limit := getattr(self, name)) is not None:
                self._require(name, parse_duration(limit, name), "more than 0, or None")
        self._check_nights()
        self._check_serving()
        self._check_queries()

    def _check_nights(self) -> None:
        wanted = 'a day or more, such as "28d", or "never"'
        try:
            self._require("retune", retune_days(self) != 0, wanted)
        except SweepfleetError:
            self._require("retune", False, wanted)
        if (worse := self.retune_if_worse) is not None:
            self._require("retune_if_worse", _is_fraction(worse) and worse, "a fraction above 0, such as 0.25")
            self._require("retune", self.retune is not None, f"{wanted}, since retune_if_worse judges refits")
        self._require("final_fit", isinstance(self.final_fit, bool), "True or False")
        if self.keep is not None:
            require_count(self.keep, "keep")

    def _check_serving(self) -> None:
        for name, arguments in (("evaluate", "model, data"), ("predict", "model, data"), ("fallback", "data")):
            fits = (function := getattr(self, name)) is None or _takes(function, arguments.count(",") + 1)
            self._require(name, fits, f"a function {name}({arguments})")
        is_rule = self.promote in ("always", "guarded", "manual") or _takes(self.promote, 2)
        self._require("promote", is_rule, '"always", "guarded", "manual" or a function promote(candidate, serving)')
        self._require("tolerance", _is_fraction(self.tolerance), "a fraction of 0 or more, such as 0.1")
        if self.promote == "guarded":
            self._require("evaluate", self.evaluate, 'a function evaluate(model, data), since promote is "guarded"')
        self._require("actuals", isinstance(self.actuals, Actuals | None), "sf.Actuals(...)")
        for name in ("predict_query", "predict_scan", "fallback", "actuals"):
            if getattr(self, name) is not None:
                self._require("predict", self.predict, f"a function predict(model, data), since {name} is set")

    def _check_queries(self) -> None:
        for name in ("predict_query", "scan", "predict_scan"):
            self._require(name, getattr(self, name) is None or _is_sql(getattr(self, name)), "SQL")
        if self.predict_scan:
            self._require("predict_query", self.predict_query, "the SQL for one subset of predict_scan's rows")
        tables = {} if self.tables is None else self.tables
        are_queries = isinstance(tables, Mapping) and all(map(_is_sql, (*tables, *tables.values())))
        self._require("tables", are_queries, 'a dict of SQL by name, such as {"products": "select * from products"}')

    def _require(self, argument: str, holds: object, wanted: str) -> None:
        if not holds:
            found = getattr(self, argument)
            shown = f"{found.__name__}{inspect.signature(found)}" if inspect.isfunction(found) else f"{found!r:.80}"
            raise SweepfleetError(f'In the fleet "{self.name}", {argument} is {shown}. It must be {wanted}.')


def _is_fraction(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def _is_sql(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def retune_days(fleet: Fleet) -> int | None:
    """None if no subset is ever due."""
    return None if fleet.retune in (None, "never") else int(parse_duration(fleet.retune or 0, "retune") // 86400)


def prepare_limit(fleet: Fleet) -> float | None:
    """Whoever limits trials wants no lane to hang, but `prepare` may rightly take much longer than a trial."""
    if fleet.prepare_timeout is not None:
        return parse_duration(fleet.prepare_timeout, "prepare_timeout")
    return None if fleet.trial_timeout is None else max(3600, 10 * parse_duration(fleet.trial_timeout, "trial_timeout"))


def module_of(fleet: Fleet) -> str:
    """Name the module in which a fleet was made. Its folder is where the settings are looked for."""
    return str(vars(fleet)["_module"])


def _calling_module() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, "dataclasses"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "__main__")) if frame else "__main__"


def check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise SweepfleetError(
            f"{name!r:.80} cannot name a fleet. Use up to 64 letters, digits, dots, hyphens and underscores."
        )


def with_data(train: Any, data: object) -> Any:
    """Give `train` its data, which leaves an ordinary Tune trainable: a function of the config, or a class."""
    by_name = _takes_data_by_name(train)

    def call(function: Callable[..., Any], config: dict[str, Any]) -> Any:
        return function(config, data=data) if by_name else function(config, data)

    def setup(self: Any, config: dict[str, Any]) -> None:
        call(train.setup.__get__(self), config)

    def generator(config: dict[str, Any]) -> Any:
        yield from call(train, config)

    if inspect.isclass(train):
        return type(train.__name__, (train,), {"setup": setup})
    return generator if inspect.isgeneratorfunction(train) else lambda config: call(train, config)


def _takes_data_by_name(train: Any) -> bool:
    """Stock Tune's `with_parameters` passes `data=` by name. Any other name is given its value by position."""
    return _accepts(train, 1, "data")


def _is_trainable(train: Any) -> bool:
    if not callable(train) or inspect.isclass(train) != hasattr(train, "setup"):
        return False
    return _takes_data_by_name(train) or _accepts(train, 2)


def _accepts(train: Any, positional: int, *named: str) -> bool:
    setup = getattr(train, "setup", None) if inspect.isclass(train) else None
    return _takes(setup, 1 + positional, *named) if setup else _takes(train, positional, *named)


def _takes(function: Any, positional: int, *named: str) -> bool:
    try:
        inspect.signature(function).bind(*range(positional), **dict.fromkeys(named))
    except (TypeError, ValueError):
        return False
    return True
