import pytest

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.fleet.settings import load_settings

CLEAN = 'store = "café"\n\n[limits]\nsweeps = 8\nnode_cache = "2GB"\nnode_wait = "1h30m"\n'


def test_without_a_file_all_is_beside_the_fleet(tmp_path):
    settings = load_settings(tmp_path)

    assert (settings.store, settings.source.files) == (str(tmp_path / ".sweepfleet"), tmp_path / "data")
    assert (settings.cluster.address, settings.limits.pulls, settings.limits.node_wait) == (None, 4, 1800)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_the_file_is_found_upward_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "sweepfleet.toml").write_bytes(CLEAN.replace("\n", line_end).encode(encoding))

    settings = load_settings(tmp_path / "fleets" / "demand")

    assert settings.store == str(tmp_path / "café")
    assert (settings.limits.sweeps, settings.limits.node_cache, settings.limits.node_wait) == (8, 2 * 10**9, 5400)


def test_the_environment_overrides_one_key_and_leaves_the_rest(tmp_path, monkeypatch):
    (tmp_path / "sweepfleet.toml").write_text(CLEAN + '[source]\nfiles = "data"')
    monkeypatch.setenv("SWEEPFLEET_STORE", "s3://bucket/store")
    monkeypatch.setenv("SWEEPFLEET_LIMITS__NODES", "3")
    monkeypatch.setenv("SWEEPFLEET_SOURCE__SNOWFLAKE", "prod")

    settings = load_settings(tmp_path)

    assert (settings.store, settings.limits.nodes, settings.limits.sweeps) == ("s3://bucket/store", 3, 8)
    assert (settings.source.snowflake, settings.source.files) == ("prod", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[limits]\nsweps = 2", 'Did you mean "limits.sweeps"'),
        ("[limit]\nsweeps = 2", 'Did you mean "limits"'),
        ('[limits]\nstore = "x"', r"Mind which \[section\]"),
        ("[limits]\nsweeps = 0", "limits.sweeps is wrong"),
        ('[limits]\nnode_cache = "lots"', "not a size"),
        ('[limits]\nnode_wait = "soon"', "not a duration"),
        ("limits = 3", "limits is wrong"),
        ("store = “x”", "curly quotes"),
        ('store = "C:\\Users\\x"', "single quotes"),
        ('[source]\nfiles = "a"\nsnowflake = "b"', "both snowflake and files"),
    ],
)
def test_a_wrong_setting_names_the_cause_and_the_fix(tmp_path, text, message):
    (tmp_path / "sweepfleet.toml").write_text(text)

    with pytest.raises(SweepfleetError, match=message):
        load_settings(tmp_path)


def test_a_wrong_variable_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPFLEET_LIMITS__PULLS", "many")

    with pytest.raises(SweepfleetError, match="SWEEPFLEET_LIMITS__PULLS"):
        load_settings(tmp_path)
