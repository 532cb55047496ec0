import os

from sweepfleet.orchestrator.lanes import trash
from tests.support.waiting import wait_until


def test_a_folder_goes_whole_and_what_it_links_to_stays(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    (kept / "rows").write_text("mine")
    (inner := tmp_path / "trial" / "inner").mkdir(parents=True)
    (inner / "folder").symlink_to(kept)
    (inner / "file").symlink_to(kept / "rows")
    (inner / "broken").symlink_to(tmp_path / "nothing")
    (inner / os.fsdecode(b"\xff")).touch(0o444)
    (tmp_path / "link").symlink_to(kept)

    trash.discard(tmp_path / "missing", tmp_path / "link", tmp_path / "trial")

    wait_until(lambda: not (tmp_path / "trial").exists())
    assert (kept / "rows").read_text() == "mine"
