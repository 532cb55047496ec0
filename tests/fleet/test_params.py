"""Which params are part of a sweep's key."""

import sys
import types
from datetime import date

import pytest

from sweepfleet.base.values import key_of
from sweepfleet.orchestrator.batch.params import BatchParams
from sweepfleet.orchestrator.fleet.identity import identify
from sweepfleet.orchestrator.fleet.project import load_project

NIGHTLY = "the query's params"
FLEET = """
import functools, ray, yaml
import sweepfleet as sf
import helpers

DATE = "run_" + "date"
HORIZON = "horizon"

def fit(rows, **options): ...
def horizon(params): return params["horizon"]
def everything(given): return list(given.params.values())
def timed(function): return functools.wraps(function)(lambda *given: function(*given))
def predict(model, data): return data.params["run_date"]

class Holder:
    def __init__(self, data):
        self.data = data
    def read(self):
        return fit([], **self.data.params)

{code}

fleet = sf.Fleet(
    "f", query="select :least", subsets=[], train=train, predict=predict, space={{}}, metric="m", params={params}
)
"""
PARAMS = "{'horizon': 7, 'least': 1}"
READS_IT = [
    "fit(data.table(), **data.params)",
    "data.params['run_date']",
    "data.params[DATE]",
    "data.params.get(config['key'])",
    "p = data.params; '{run_date}'.format_map(p)",
    "d = data; [*d.params.items()]",
    "getattr(data, 'params')[DATE]",
    "getattr(data, config['name'])",
    "everything(data)",
    "everything(given=data)",
    "everything(data.final)",
    "Holder(data).read()",
    "ray.remote(everything).remote(data)",
    "yaml.dump(data)",
    "library = yaml.Dumper(None); library.represent(data)",
    "import dates; dates.of(data)",
    "(lambda: data.params)()",
]
DOES_NOT = [
    "data.table()['run_date']",
    "data.params['horizon'], data.table()['run_date']",
    "data.params[HORIZON], data.params.get('least', 0), 'horizon' in data.params",
    "p = data.params; p['horizon']",
    "horizon(data.params)",
    "fit(data.table(), horizon=data.params['horizon']).params",
    "getattr(data, 'params')['horizon']",
    "ray.put(data), data.params['horizon']",
    "1 if data.final else fit([]).params",
]


def parts(folder, code, day, params=PARAMS, **given):
    (folder / "helpers.py").write_text("")
    (folder / "dates.py").write_text("def of(data):\n    return dict(data.params)")
    (folder / "fleet.py").write_text(FLEET.format(code=code, params=params))
    project = load_project(folder / "fleet.py")
    reads = identify(project.fleet, {}, project.root, project.import_paths).reads
    return BatchParams(project.fleet, given, date(2026, 1, day)).parts(reads)


@pytest.mark.parametrize("body", READS_IT + DOES_NOT)
def test_a_new_date_calls_for_a_refit_if_the_code_may_read_it(tmp_path, body):
    first, second = (parts(tmp_path, f"def train(config, data):\n    {body}", day) for day in (1, 2))

    assert [name for name in first if first[name] != second[name]] == ([NIGHTLY] if body in READS_IT else [])


@pytest.mark.parametrize(
    "train",
    [
        "@timed\ndef train(config, rows):\n    BODY",
        "train = functools.partial(lambda first, config, rows: BODY, 1)",
        "class train:\n    def setup(self, config, rows):\n        BODY",
    ],
)
@pytest.mark.parametrize(("body", "counts"), [("fit([], **rows.params)", True), ("rows.params['horizon']", False)])
def test_so_it_is_however_train_is_made(tmp_path, train, body, counts):
    first, second = (parts(tmp_path, train.replace("BODY", body), day) for day in (1, 2))

    assert (first != second) == counts


@pytest.mark.parametrize(
    ("body", "counts"),
    [
        ("fit(**data.params)", True),
        ("data.params['run_date']", True),
        ("data.params['a'], data.params.get('b')", False),
    ],
)
def test_so_it_is_in_a_notebook(tmp_path, monkeypatch, body, counts):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    code = FLEET.replace("import helpers", "").format(code=f"def train(config, data): {body}", params=PARAMS)
    exec(code, vars(notebook))

    assert identify(notebook.fleet, {}, tmp_path, []).reads.run_date == counts


@pytest.mark.parametrize(
    ("body", "nightly"),
    [
        ("data.table()", None),
        ("data.params['horizon']", {"least": "1"}),
        ("fit([]).params", {"least": "1"}),
        ("data.params['run_date']", {"least": "1", "run_date": "2026-01-01"}),
    ],
)
def test_params_keep_the_digests_of_release_0_2(tmp_path, body, nightly):
    expected = {"params": key_of({"horizon": "7"})} | ({NIGHTLY: key_of(nightly)} if nightly else {})

    assert parts(tmp_path, f"def train(config, data):\n    {body}", 1) == expected


@pytest.mark.parametrize("default", ["__import__('datetime').date(2026, 1, 9)", "'2026-01-09'"])
@pytest.mark.parametrize("body", ["data.table()", "data.params['run_date']"])
def test_a_fleet_s_own_run_date_is_the_batch_s_date(tmp_path, default, body):
    code, params = f"def train(config, data):\n    {body}", f"{{'run_date': {default}}}"
    tonight, backfill = parts(tmp_path, code, 1, params), parts(tmp_path, code, 1, params, run_date="2026-01-03")
    fleet = load_project(tmp_path / "fleet.py").fleet

    assert (tonight, backfill) == (parts(tmp_path, code, 9, "{}"), parts(tmp_path, code, 3, "{}"))
    assert BatchParams(fleet, {}, date(2026, 1, 1)).run_date == date(2026, 1, 9)
    assert BatchParams(fleet, {"run_date": "2026-01-03"}, date(2026, 1, 1)).run_date == date(2026, 1, 3)
