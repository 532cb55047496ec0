"""One block of small refits on real hosts, with a subset that hangs and one that kills its host."""

import os

from tests.support.forecasts import read_forecasts
from tests.support.waiting import wait_until
from tests.support.workspace import by_region, finish

CODE = """
import builtins
import pyarrow as pa

SEEN = []

def train(config, data):
    region, units = data.subset["region"], data.table()["units"][0].as_py()
    note(data, units=units, leaked=[SEEN, os.environ.get("LEFT_BY"), getattr(builtins, "left_by", None)])
    SEEN.append(region)
    os.environ["LEFT_BY"] = builtins.left_by = region
    print("training", region)
    if (region, units) == ("hangs", 2):
        wait_for_file("go")
    report(config["x"], saved=f"{region} {units}")

def predict(model, data):
    if (data.subset["region"], data.table()["units"][0].as_py()) == ("kills", 2):
        os.kill(os.getpid(), signal.SIGKILL)
    return pa.table({"model": [(model.path / "saved").read_text()]})
"""
REGIONS = ["a", "hangs", "i", "j", "kills", "x", "y", "z"]


def test_a_subset_that_hangs_or_kills_its_host_holds_up_no_other_and_nothing_leaks(make_workspace, monkeypatch):
    monkeypatch.setattr("sweepfleet.orchestrator.batch.loop.subset_steps.MAX_FAULTS", 2)
    workspace = make_workspace(sweeps=2)
    target = os.fspath(workspace.folder / "forecasts")
    workspace.write_fleet(CODE, predict="predict", trials=1, retune='"never"')
    workspace.set_sales({region: [1] for region in REGIONS})
    workspace.run()
    workspace.set_sales({region: [2] for region in REGIONS})

    def ended(batch):
        return {name for name, each in by_region(batch.state()).items() if each.forecast and each.forecast.has_ended}

    with workspace.running(predict_to=target) as batch:
        wait_until(lambda: ended(batch) == set(REGIONS) - {"hangs"}, timeout=200)
        before = {row["region"]: row["model"] for row in read_forecasts(target)}
        workspace.write("go", "")
        state = finish(batch)

    assert before == {region: f"{region} 2" for region in REGIONS if region not in ("hangs", "kills")}
    assert {name: each.forecast.error.kind for name, each in by_region(state).items() if each.forecast.error} == {
        "kills": "Host died"
    }
    refits = workspace.journal.read(units=2)
    assert sorted((each["region"], each["leaked"]) for each in refits) == [(name, [[], None, None]) for name in REGIONS]
    assert max(span.subsets for lane in state.lanes for span in lane.spans) > 1
    logs = b"".join(workspace.store.read_bytes(file.path) for file in workspace.store.walk("fleets/demand/logs"))
    assert b"==== region=x: trial-0\ntraining x\n" in logs
