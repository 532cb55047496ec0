"""All that programs may rely on. Add to it, and never change or remove a line."""

import dataclasses
import inspect

import pytest

import sweepfleet as sf
from sweepfleet.cli import app
from sweepfleet.flows.deployed import run_fleet
from sweepfleet.flows.deployment import ENTRYPOINT
from sweepfleet.orchestrator.fleet.settings import ClusterSettings, Limits, Settings, SourceSettings
from sweepfleet.orchestrator.records.results import Results, Winner
from sweepfleet.orchestrator.records.summary import BatchResult, SubsetResult

BATCH_FLAGS = "--subset --subsets-file --param --refresh --force --priority --json"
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
    assert dir(sf) == sf.__all__ == ["Data", "Fleet", "Resources", "Skip", "SweepfleetError", "results", "run"]
    assert all(inspect.ismodule(value) for name, value in vars(sf).items() if not name.startswith("_"))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            sf.Fleet,
            "(name, *, query, subsets, train, space, metric, mode='min', prepare=None, trials=20, resources=<factory>, "
            "search='ax', scheduler=None, stop=None, patience=None, callbacks=None, params=None, trial_timeout=None, "
            "checkpoint_every='5m', max_age='12h', watermark=None, warm_start=True, seed=0, version=None, "
            "prepare_timeout=None, retune=None, retune_if_worse=None, final_fit=False, keep=None)",
        ),
        (
            sf.Resources,
            "(*, cpu=1, gpu=0, memory=None, parallel_trials=1, workers_per_trial=None, actors_per_trial=())",
        ),
        (sf.run, "(fleet, *, subsets=None, params=None, refresh=False, force=False, priority=0)"),
        (sf.results, "(name, *, store=None)"),
        (Results.best, "(subset)"),
        (Results.history, "(subset)"),
        (Winner.download, "(folder)"),
        (run_fleet.fn, "(subsets=None, params=None, refresh=False, force=False, priority=0)"),
    ],
)
def test_signatures(function, expected):
    assert signature(function) == expected


@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        (sf.Data, "subset path table prepared params final scaling_config run_config torch_config"),
        (Results, "best history table trials"),
        (Winner, f"subset config stale download {WINNER} metrics params rows work listed"),
        (BatchResult, "fleet batch subsets warnings to_json"),
        (SubsetResult, "subset status pulled trials score config error log work reason failed_trials trial_error"),
    ],
)
def test_members(cls, expected):
    assert members(cls) == set(expected.split())


def test_settings_and_the_deployed_flow_s_name():
    assert [list(model.model_fields) for model in (Settings, SourceSettings, ClusterSettings, Limits)] == [
        ["store", "source", "cluster", "limits"],
        ["snowflake", "files"],
        ["address", "config", "runtime_env", "node_dir"],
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
        "try": "--subset --param --pdb --json",
        "plan": BATCH_FLAGS,
        "check": "--nodes --pool --subset --param --json",
        "run": BATCH_FLAGS,
        "deploy": "--pool --serve --cron --timezone --image --json",
        "status": "--watch --store --json",
        "best": "--subset --history --download --out --store --json",
        "report": "--out --store",
        "gc": "--store --older-than --dry-run --json",
    }


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("try fleet.py", "fleet subset config reports score error skipped warnings"),
        (
            "plan fleet.py",
            "fleet concurrent_trials concurrent_sweeps expected_seconds expected_node_hours explanation "
            f"{under('per_trial', 'cpu gpu memory')} {under('subsets', 'subset action work reason')} "
            f"warnings {under('lane_hours', 'tonight typical_night sweeping_every_night')}",
        ),
        (
            "status demand",
            f"fleet counts {under('batches', 'batch state started ended seconds_left counts error')} "
            f"{under('subsets', 'subset status reason stale trials score batch error log')} "
            f"{under('subsets', 'listed failed_trials trial_error nights next_sweep')} "
            f"{under('nights', 'run_date work score').partition(' ')[2]} warnings "
            f"{under('failures', 'error traceback subsets')}",
        ),
        (
            "best demand",
            f"fleet {under('subsets', f'subset status stale config checkpoint error {WINNER}')} "
            f"{under('subsets', 'reason listed work rows metrics params')} warnings",
        ),
        ("gc --older-than 0s --dry-run", f"store dry_run bytes {under('files', 'kind path bytes')} warnings"),
    ],
)
def test_json_fields(format_1, command, arguments, expected):
    assert paths(command(*arguments.split(), "--json").json) == set(expected.split())


def test_table_columns(format_1):
    results, config = sf.results("demand"), "config.x config.depth"

    assert set(results.table().column_names) == set(
        f"region status stale error {WINNER} {config} reason listed work rows".split()
    )
    assert set(results.trials().column_names) == set(
        f"region trial score origin reports seconds node batch error log {config}".split()
    )
