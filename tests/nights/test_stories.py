"""Random stories of nights, corrections, kills, backfills, side runs, edits and rollbacks.

After each step, the six rules in docs/architecture.md must hold.
"""

import random
from collections import Counter
from contextlib import suppress

import pytest

import sweepfleet as sf
from tests.nights.shop import LOG, PLAIN, january
from tests.support.dying import dying_after

STORIES = 8
READ_BY = {each["encode"]: each["decode"] for each in (PLAIN, LOG)}


class Story:
    def __init__(self, seed, make_shop, command):
        self.draw = draw = random.Random(seed)
        # With a dozen subsets, one query gives all of their rows.
        regions = [f"r{number}" for number in range(12 if seed % 4 == 3 else 2)]
        options = {"retune": draw.choice([None, "never", "3d"]), "promote": draw.choice(["always", "guarded"])}
        self.shop, self.command = make_shop(*regions, **options, final_fit=draw.random() < 0.3, keep=3), command
        self.day, self.issued, self.told = 3, {}, []
        self.shop.sell(10, 1, 2)
        self.shop.run(self.day)
        self.issued = self.shop.forecasts()

    def play(self, step):
        self.told.append(step.__name__)
        may_replace = step(self) or ()
        forecasts = self.shop.forecasts()
        latest = max(day for _, day in self.issued)
        for (region, day), row in forecasts.items():
            assert row["saw"] < str(january(day)), "A forecast has seen the future."
            assert row["read_as"] == READ_BY[row["scale"]], "A model met code that was not written for it."
            assert row["edit"] != "side", "A side run's model made a forecast of production's."
            if (region, day) in self.issued and day < latest and day not in may_replace:
                assert row == self.issued[region, day], "Issued rows were replaced."
        assert forecasts.keys() >= self.issued.keys()
        self.issued = forecasts

    def night(self):
        self.shop.sell(self.draw.choice([9, 10, 11, 30]), self.day, regions=self._some())
        self.day += 1
        self.rerun()

    def correction(self):
        self.shop.sell(self.draw.randint(5, 40), self.draw.randint(1, self.day - 1), regions=self._some())
        self.rerun()

    def rerun(self):
        for subset in self._ran(self.shop.run(self.day, status=None)):
            region, forecast = subset["subset"]["region"], subset["forecast"]
            row, total = self.shop.forecasts().get((region, self.day)), self.shop.total(region, self.day)
            assert subset["status"] in ("done", "unchanged")
            if forecast["status"] == "done":
                assert (row["given"], row["model_id"]) == (total, subset["serving"]), "It is not of tonight's rows."
            if subset["serving"] == subset["model"]:
                assert (forecast["status"], row["trained_on"]) == ("done", total), "It trained on other rows."

    def kill(self):
        self.shop.sell(9999, self.day - 1)
        with dying_after(self.draw.randint(0, 25)):
            self.shop.run(self.day, status=None)
        self.shop.sell(self.draw.randint(5, 40), self.day - 1)
        self.rerun()

    def backfill(self):
        day, before = self.draw.randint(2, self.day - 1), self.shop.status()["subsets"]
        serving = self._serving()
        self.draw.choice([self.shop.run, self.shop.predict])(day, status=None)
        # A subset that has had no new rows since then has no later model, so the batch may give it one.
        moved = {region for region, model in self._serving().items() if model.id != serving[region].id}
        assert all(serving[region].params["run_date"] <= str(january(day)) for region in moved), before

    def side_run(self):
        self.shop.edit("side.py", **self.draw.choice([PLAIN, LOG]), train_edit="side", keep=1)
        before, plan = self.shop.status(), self._plan()
        result = self.shop.run(self.day, "--no-promote", file="side.py", to=self.draw.choice(["side", "forecasts"]))
        assert (self.shop.status(), self._plan()) == (before, plan), "A side run changed what is not its own."
        for subset in result["subsets"]:
            assert subset["forecast"]["status"] == "kept" or subset["forecast"]["model"] == subset["model"]

    def other_fleet(self):
        self.shop.edit("other.py", name="other", factor=0)
        self.shop.run(self.day, file="other.py", status=2)

    def edit(self):
        scale = PLAIN if self.shop.code["encode"] == LOG["encode"] else LOG
        self.shop.edit(**self.draw.choice([scale, scale, {"train_edit": len(self.told)}, {"factor": len(self.told)}]))
        self.rerun() if self.draw.random() < 0.7 else self._ran(self.shop.predict(self.day, status=None))

    def rollback(self):
        with suppress(sf.SweepfleetError):
            sf.rollback("demand", subset={"region": self._some()[0]})
        serving = self._serving()
        for forecast in self._ran(self.shop.predict(self.day, status=None)):
            assert forecast["status"] == "failed" or forecast["model"] == serving[forecast["subset"]["region"]].id

    def gc(self):
        self.command("gc", "--older-than", "0s")

    def _ran(self, result):
        """The one forecast that may fail is that of a model which today's `predict` was not written for."""
        for subset in result["subsets"]:
            error = subset.get("forecast", subset)["error"]
            assert error is None or error.startswith("Other code"), error
        return result["subsets"]

    def _some(self):
        return self.draw.sample(sorted(self.shop.sales), self.draw.choice([1, len(self.shop.sales)]))

    def _serving(self):
        return {region: sf.results("demand").best({"region": region}) for region in self.shop.sales}

    def _plan(self):
        subsets = self.command("plan", "fleet.py", "--param", f"run_date={january(self.day)}", "--json").json["subsets"]
        return [(each["action"], each["work"]) for each in subsets]


STEPS_BY_WEIGHT = {
    Story.night: 4,
    Story.correction: 1,
    Story.kill: 2,
    Story.backfill: 2,
    Story.side_run: 1,
    Story.other_fleet: 1,
    Story.edit: 2,
    Story.rollback: 2,
    Story.gc: 1,
}


@pytest.mark.parametrize("seed", range(STORIES))
def test_the_six_rules_hold_after_every_step(seed, make_shop, command):
    story = Story(seed, make_shop, command)
    steps = list(Counter(STEPS_BY_WEIGHT).elements())
    story.draw.shuffle(steps)

    for step in steps:
        try:
            story.play(step)
        except AssertionError as error:
            error.add_note(f"After: {', '.join(story.told)}")
            raise
