"""One store through several batches: only what changed is pulled or trained again. The tests run in order."""

import pytest

from sweepfleet.orchestrator.journal.garbage import find_garbage, remove
from sweepfleet.orchestrator.preview import preview
from tests.support.workspace import by_region, finish, statuses

CODE = """
def train(config, data):
    note(data, x=config["x"])
    wait_for_file("go")
    assert 0 not in data.table()["units"].to_pylist(), "a row without units"
    report(abs(config["x"] - 0.3), saved=sorted(data.table()["units"].to_pylist()))
"""


@pytest.fixture(scope="module")
def workspace(make_workspace):
    workspace = make_workspace()
    workspace.set_sales({"amer": [1, 2], "emea": [3, 4, 5]})
    workspace.write_fleet(CODE, trials=3)
    return workspace


def reasons(workspace, **request):
    return {each.subset.values["region"]: each.reason for each in preview(workspace.spec(**request)).subsets}


def pulled(state):
    return {region for region, subset in by_region(state).items() if subset.pulled}


def test_two_batches_at_once_pull_and_train_each_subset_once(workspace):
    assert reasons(workspace) == {"amer": "new", "emea": "new"}
    assert not (workspace.folder / ".sweepfleet").exists()

    with workspace.running() as first, workspace.running() as second:
        workspace.journal.wait_for()
        workspace.write("go", "")
        states = finish(first), finish(second)

    for region in ("amer", "emea"):
        assert sorted(statuses(state)[region] for state in states) == ["done", "unchanged"]
        assert sum(region in pulled(state) for state in states) == 1
        assert len(workspace.journal.read(region=region)) == 3


def test_an_unchanged_batch_pulls_nothing_and_starts_no_lane(workspace):
    assert reasons(workspace) == {"amer": "unchanged", "emea": "unchanged"}

    state = workspace.run()

    assert (state.counts(), pulled(state), state.lanes) == ({"unchanged": 2}, set(), ())


def test_the_same_rows_in_another_order_are_unchanged_after_a_refresh(workspace):
    workspace.set_sales({"emea": [5, 3, 4], "amer": [2, 1]})

    state = workspace.run(refresh=True)

    assert (state.counts(), pulled(state), state.lanes) == ({"unchanged": 2}, {"amer", "emea"}, ())


def test_raising_trials_tops_up_and_new_rows_start_from_the_own_winner(workspace):
    before = {region: workspace.results().best({"region": region}) for region in ("amer", "emea")}
    workspace.write_fleet(CODE, trials=5)
    assert reasons(workspace)["amer"] == "3 of 5 trials have finished"
    assert preview(workspace.spec()).expected.node_hours > 0
    workspace.set_sales({"amer": [1, 2], "emea": [3, 4, 6], "apac": [7]})

    state = workspace.run()

    assert state.counts() == {"done": 3}
    assert len({entry["x"] for entry in workspace.journal.read(region="amer")}) == 5
    assert len(workspace.journal.read(region="amer")) == 5
    again = [trial for trial in workspace.trials("emea") if trial.batch == state.id]
    assert (again[0].origin, again[0].config) == ("own winner", before["emea"].config)
    assert workspace.trials("apac")[0].origin == "siblings"
    assert workspace.saved("emea") == "[3, 4, 6]"


def test_force_trains_again_and_a_failed_sweep_leaves_the_winner_stale(workspace):
    before = len(workspace.journal.read(region="amer"))
    workspace.set_sales({"amer": [1, 2], "emea": [0], "apac": [7]})

    state = workspace.run(force=True, subsets=[{"region": "amer"}, {"region": "emea"}])

    assert statuses(state) == {"amer": "done", "emea": "failed"}
    assert len(workspace.journal.read(region="amer")) == before + 5
    assert workspace.results().best({"region": "emea"}).stale
    assert workspace.saved("emea") == "[3, 4, 6]"


def test_gc_frees_old_snapshots_and_keeps_every_record_and_winner(workspace, tmp_path):
    store, results = workspace.store, workspace.results()
    records = {file.path for file in store.walk("fleets") if file.path.endswith(".json")}

    garbage = find_garbage(store, older_than=3600)
    remove(store, garbage)

    assert {each.kind for each in garbage} == {"snapshots"}
    assert sum(file.path.endswith(".parquet") for file in store.walk("snapshots")) == 3
    assert records <= {file.path for file in store.walk("fleets")}
    models = [(each.download(tmp_path) / "saved").read_text() for each in results.history({"region": "emea"})]
    assert models == ["[3, 4, 5]", "[3, 4, 6]"]
    state = workspace.run(subsets=[{"region": "amer"}])
    assert (state.counts(), pulled(state)) == ({"unchanged": 1}, set())


def test_old_rows_make_their_winner_current_again_and_plan_names_a_change(workspace):
    workspace.set_sales({"amer": [1, 2], "emea": [3, 4, 6], "apac": [7]})

    assert workspace.run().counts() == {"unchanged": 3}
    assert not workspace.results().best({"region": "emea"}).stale

    workspace.write_fleet(CODE.replace("0.3", "0.4"), trials=5)
    assert set(reasons(workspace).values()) == {"train changed"}


def test_a_top_up_that_finds_nothing_more_to_run_settles_the_sweep(make_workspace):
    workspace, flat = make_workspace(), "def train(config, data):\n    return {'loss': 1}"
    for trials in (3, 6):
        workspace.write_fleet(flat, trials=trials, patience=2)
        assert workspace.run().subsets[0].trials == 3

    assert reasons(workspace) == {"emea": "unchanged"}


def test_a_slow_batch_on_old_rows_leaves_the_model_of_newer_rows_current(make_workspace):
    workspace = make_workspace(sweeps=2)
    code = """
    def train(config, data):
        note(data)
        if data.table().num_rows == 3:
            wait_for_file("go")
        report(1, saved=f"{data.table().num_rows} rows")
    """
    workspace.write_fleet(code, trials=1)

    with workspace.running() as slow:
        workspace.journal.wait_for()
        workspace.set_sales({"emea": [1, 2, 3, 4]})
        workspace.run(refresh=True)
        workspace.write("go", "")

        assert "newer rows" in finish(slow).warnings[0]
    assert workspace.saved("emea") == "4 rows"
