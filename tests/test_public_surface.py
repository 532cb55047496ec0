"""All that programs may rely on. Add to it, and never change or remove a line."""

import dataclasses
import inspect

import pytest

import sweepfleet as sf
from sweepfleet.cache.model import Model
from sweepfleet.cli import app
from sweepfleet.flows.deployed import run_fleet
from sweepfleet.flows.deployment import ENTRYPOINT
from sweepfleet.orchestrator.fleet.settings import ClusterSettings, Limits, Settings, SourceSettings
from sweepfleet.orchestrator.journal.serving import Change, LeftAlone, Rollback, WithdrawnForecast
from sweepfleet.orchestrator.results.results import Results, Winner
from sweepfleet.orchestrator.results.summary import BatchResult, PredictResult, SubsetForecast, SubsetResult

BATCH_FLAGS = "--subset --subsets-file --param --refresh --force --priority --no-promote"
RUN = "subsets=None, params=None, refresh=False, force=False, priority=0, predict_to=None, no_promote=False"
COST = "cost overhead_cost cost_unit"
NIGHT = "run_date verdict headline batches counts came went started ended seconds queries"
WINNER = "metric score trial trials snapshot code batch time"


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def members(cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return {name for name in (*fields, *vars(cls)) if not name.startswith("_")}


def paths(document, prefix=""):
    """Name every field of a JSON document, but for the user's own."""
    if isinstance(document, list):
        return {path for item in document for path in paths(item, prefix) if isinstance(item, dict)}
    if not isinstance(document, dict):
        return set()
    inner = (paths(value, f"{name}.") for name, value in document.items() if name not in ("subset", "config", "counts"))
    return {prefix + name for name in document}.union(*inner) - {f"{prefix}region"}


def under(parent, names):
    return " ".join([parent, *(f"{parent}.{name}" for name in names.split())])


def test_nothing_else_is_exported():
    assert dir(sf) == sf.__all__
    assert " ".join(sf.__all__) == (
        "Actuals Checks Data Fleet Resources Skip SweepfleetError backtest predict promote results rollback run"
    )
    assert all(inspect.ismodule(value) for name, value in vars(sf).items() if not name.startswith("_"))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            sf.Fleet,
            "(name, *, query, subsets, train, space, metric, mode='min', prepare=None, trials=20, resources=<factory>, "
            "search='ax', scheduler=None, stop=None, patience=None, callbacks=None, params=None, trial_timeout=None, "
            "checkpoint_every='5m', max_age=None, watermark=None, warm_start=True, seed=0, version=None, "
            "prepare_timeout=None, retune=None, retune_if_worse=None, final_fit=False, keep=None, promote='always', "
            "tolerance=0.1, evaluate=None, predict=None, predict_query=None, fallback=None, scan=None, "
            "predict_scan=None, tables=None, actuals=None, checks=<factory>)",
        ),
        (sf.Actuals, "(query, *, on, value, forecast=None, season='7d', quantiles=None)"),
        (Results.accuracy, "(*, by='subset', last=None, against=())"),
        (
            sf.Resources,
            "(*, cpu=1, gpu=0, memory=None, parallel_trials=1, workers_per_trial=None, actors_per_trial=())",
        ),
        (sf.Checks, "(*, rows=1.5, coverage=0.5, late=True, forecast=100, custom=None)"),
        (sf.run, f"(fleet, *, {RUN}, accept=False, finish_by=None)"),
        (sf.predict, "(fleet, *, to, subsets=None, params=None, refresh=False, priority=0, accept=False)"),
        (
            sf.backtest,
            "(fleet, *, start, end, every='1d', against=(), params=None, by='subset', force=False, accept=False)",
        ),
        (sf.promote, "(fleet, *, subset, model=None, pin=None, store=None)"),
        (sf.rollback, "(fleet, *, subset=None, batch=None, store=None)"),
        (sf.results, "(name, *, store=None)"),
        (Results.best, "(subset)"),
        (Results.history, "(subset)"),
        (Winner.download, "(folder)"),
        (run_fleet.fn, f"({RUN}, predict_only=False, accept=False, finish_by=None)"),
    ],
)
def test_signatures(function, expected):
    assert signature(function) == expected


@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        (sf.Data, "subset path table prepared params final scaling_config run_config torch_config save"),
        (Model, "id path config score metrics rows params trained_at saved"),
        (Results, "best history table trials accuracy"),
        (Winner, f"subset config stale download {WINNER} metrics params rows work listed id serves"),
        (BatchResult, f"{COST} fleet batch subsets warnings objections accuracy night deferred to_json to"),
        (PredictResult, f"{COST} fleet batch to subsets warnings objections accuracy night to_json"),
        (SubsetForecast, "subset status rows model error cost"),
        (Change, "subset before serving pinned"),
        (Rollback, "fleet subsets left_alone forecasts"),
        (LeftAlone, "subset reason"),
        (WithdrawnForecast, "to params subset model batch rows"),
        (
            SubsetResult,
            "subset status pulled trials score config error log work reason failed_trials trial_error "
            "model serving promoted forecast cost deferred",
        ),
    ],
)
def test_members(cls, expected):
    assert members(cls) == set(expected.split())


def test_settings_and_the_deployed_flow_s_name():
    assert [list(model.model_fields) for model in (Settings, SourceSettings, ClusterSettings, Limits)] == [
        ["store", "source", "cluster", "limits"],
        ["snowflake", "files"],
        ["address", "config", "runtime_env", "node_dir", "prices"],
        ["sweeps", "nodes", "pulls", "node_cache", "node_wait"],
    ]
    assert (run_fleet.name, ENTRYPOINT) == ("sweepfleet", "sweepfleet.flows.deployed.run_fleet")


def test_commands_and_flags():
    def flags(name):
        arguments = app[name].assemble_argument_collection()
        return " ".join(each.name for each in arguments if each.name.startswith("--") and not each.children)

    assert {name: flags(name) for name in app if not name.startswith("-")} == {
        "demo": "--all",
        "init": "--cluster",
        "try": "--subset --param --config --best --final --evaluate --predict --pdb --json",
        "plan": f"{BATCH_FLAGS} --json",
        "check": "--nodes --pool --subset --param --json",
        "run": f"{BATCH_FLAGS} --predict-to --finish-by --accept --json",
        "predict": "--to --subset --subsets-file --param --refresh --priority --accept --json",
        "promote": "--subset --model --pin --unpin --store --json",
        "rollback": "--subset --batch --store --json",
        "deploy": "--pool --serve --cron --timezone --image --predict-to --no-promote --finish-by --json",
        "status": "--watch --store --json",
        "best": "--subset --history --model --download --out --store --json",
        "accuracy": "--last --by --against --param --out --store --json",
        "backtest": "--from --to --every --against --param --by --force --accept --out --json",
        "report": "--out --store",
        "gc": "--store --older-than --dry-run --json",
    }


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("try fleet.py", "fleet subset config reports score error skipped warnings model forecast"),
        (
            "plan fleet.py",
            "fleet concurrent_trials concurrent_sweeps expected_seconds expected_node_hours explanation objections "
            f"{under('per_trial', 'cpu gpu memory')} {under('subsets', 'subset action work reason expected_cost')} "
            "expected_cost expected_overhead_cost cost_unit "
            f"warnings {under('lane_hours', 'tonight typical_night sweeping_every_night')}",
        ),
        (
            "status demand",
            "fleet objections accuracy counts "
            f"{under('batches', 'batch state started ended seconds_left counts error')} "
            f"{under('subsets', 'subset status reason stale trials score batch error log')} "
            f"{under('subsets', 'listed failed_trials trial_error nights next_sweep')} "
            f"{under('nights', 'run_date work score').partition(' ')[2]} warnings "
            f"{under('failures', 'error traceback subsets to')} forecasts "
            f"{under('batches', 'to trains forecasts no_promote accepted')} "
            f"{under('subsets', 'model serving serving_since serving_score pinned promotion held_back backtest')} "
            f"{under('promotion', 'why model score rival rival_score evaluated error log').partition(' ')[2]} "
            f"{under('serving', 'latest held_back none pinned')} subsets.forecasts "
            f"{under('night', NIGHT)} subsets.run_date batches.run_date "
            f"{COST} {under('batches', COST)} subsets.cost deferred subsets.deferred",
        ),
        (
            "best demand",
            f"fleet {under('subsets', f'subset status stale config checkpoint error {WINNER}')} "
            f"{under('subsets', 'reason listed work rows metrics params model serves accepted')} warnings",
        ),
        ("gc --older-than 0s --dry-run", f"store dry_run bytes {under('files', 'kind path bytes')} warnings"),
    ],
)
def test_json_fields(format_1, command, arguments, expected):
    assert paths(command(*arguments.split(), "--json").json) == set(expected.split())


def test_table_columns(format_1):
    results, config = sf.results("demand"), "config.x config.depth"

    assert set(results.table().column_names) == set(
        f"region status stale error {WINNER} {config} reason listed work rows model serves".split()
    )
    assert set(results.trials().column_names) == set(
        f"region trial score origin reports seconds node batch error log {config}".split()
    )
