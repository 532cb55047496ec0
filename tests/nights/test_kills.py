import json
import subprocess
import sys

from tests.support.manual import ROOT


def test_kills_in_blocks_commits_folds_gc_and_target_writes_lose_and_double_nothing(store, tmp_path):
    (project := tmp_path / "project").mkdir()
    places = [project, f"{store.url}/stores", f"{store.url}/targets/forecasts"]

    command = [sys.executable, "-m", "tests.support.chaos_blocks", *map(str, places), "8", "0"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    assert done.returncode == 0, done.stderr
    assert sum(json.loads(done.stdout).values()) >= 8
