"""A store that the first release wrote. amer has had two winners, emea's is stale, and apac was cut off mid-trial."""

import sweepfleet as sf
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.batch.spec import Request
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.launch import launched
from tests.support.workspace import finish, statuses


def test_its_winners_trials_and_models_can_be_read(format_1, command):
    command("gc", "--older-than", "0s")
    results = sf.results("demand")

    models = [each.download("model").joinpath("model.txt").read_text() for each in results.history({"region": "amer"})]
    assert models == ["1 units", "5 units"]
    assert results.best({"region": "emea"}).stale
    assert results.trials().num_rows == 4


def test_its_status_and_report_can_be_made(format_1, command):
    status = command("status", "demand", "--json").json
    command("report", "demand")

    assert status["counts"] == {"done": 1, "empty": 1, "failed": 1, "not_run": 1}
    assert "negative units" in (format_1 / "report.html").read_text()


def test_the_same_code_and_rows_are_still_unchanged(format_1):
    with launched(load_project("fleet.py"), Request([{"region": "amer"}])) as batch:
        assert statuses(finish(batch)) == {"amer": "unchanged"}


def test_its_winner_is_refitted_and_its_unfinished_sweep_goes_on_from_its_checkpoint(format_1):
    fleet, before = format_1 / "fleet.py", sf.results("demand").best({"region": "amer"})
    fleet.write_text(fleet.read_text().replace("trials=2,", 'trials=2, retune="never",'))
    with (format_1 / "data" / "sales.csv").open("a") as sales:
        sales.write("amer,100\n")
    [file] = (format_1 / "store").rglob("progress/*.json")
    attempt = Attempt(Store(str(format_1 / "store")), file.parents[1].relative_to(format_1 / "store").as_posix())
    [stored] = attempt.progress()

    with launched(load_project("fleet.py"), Request([{"region": "apac"}, {"region": "amer"}])) as batch:
        apac, amer = finish(batch).subsets

    assert (apac.state, amer.state, amer.work, amer.trials, amer.config) == ("done", "done", "refit", 1, before.config)
    resumed, _ = attempt.trials()
    # The fleet reports once in a trial, so only one that went on from its checkpoint has two reports.
    assert (resumed.point, resumed.reports) == (stored.point, stored.reports + 1)
    assert (
        sf.results("demand").best({"region": "apac"}).download("model").joinpath("model.txt").read_text() == "3 units"
    )


def test_a_param_that_its_code_cannot_have_read_trains_nothing_again(format_1, command):
    fleet = format_1 / "fleet.py"
    fleet.write_text(fleet.read_text().replace("trials=2,", 'trials=2, params={"unused": 1},'))

    for _ in range(2):
        with launched(load_project("fleet.py"), Request([{"region": "amer"}])) as batch:
            assert statuses(finish(batch)) == {"amer": "unchanged"}
    assert len(sf.results("demand").history({"region": "amer"})) == 2
