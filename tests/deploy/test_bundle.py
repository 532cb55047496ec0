import io
import os
import zipfile
from datetime import date, datetime
from decimal import Decimal

import pytest

from sweepfleet import SweepfleetError, cluster_configs
from sweepfleet.orchestrator.batch.spec import BatchSpec, Request
from sweepfleet.orchestrator.capacity.cluster_file import read_cluster_file
from sweepfleet.orchestrator.cluster.runtime_secrets import redacted, without_secrets
from sweepfleet.orchestrator.fleet import bundle
from sweepfleet.orchestrator.remote.job_request import place_request, read_request
from sweepfleet.orchestrator.remote.stored_project import store_project, stored_project
from tests.support.workspace import Workspace

USES_HELPER = """
from {module} import SCALE

def train(config, data):
    return {{"loss": SCALE * config["x"]}}
"""


@pytest.fixture
def workspace(tmp_path):
    made = Workspace(tmp_path / "project")
    made.write_fleet()
    return made


def deployed(workspace):
    spec = workspace.spec()
    return store_project(spec, spec.settings)


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_bundle_holds_code_and_configuration_but_no_data_environment_or_secret(workspace):
    wanted = ["lib/model.py", "lib/tokenizer.py", "sql/rows.sql", "conf/model.yaml", "data/load.py"]
    unwanted = [".env", "prod.env", ".git/config", "rows.csv", "model.pt", "data/rows.json", "key.p8", "scratch/a.py"]
    unwanted += ["env/pyvenv.cfg", "env/lib/six.py", "lib/__pycache__/model.py", "old.py"]
    secret = {
        "connections.toml": "[prod]",
        "secrets.py": "KEY = 1",
        "conf/db.yaml": "password: swordfish",
        "conf/mirror.txt": "https://me:swordfish@example.invalid",
        "signing.py": 'KEY = "-----BEGIN PRIVATE KEY-----\\nMIIE"',
    }
    for name, text in (dict.fromkeys(wanted + unwanted, "") | secret).items():
        workspace.write(name, text)
    workspace.write(".gitignore", "scratch/")
    workspace.write(".sweepfleetignore", "old.py")

    contents = bundle.collect(workspace.spec().project)

    assert sorted(contents.files) == sorted([*wanted, "fleet.py"])
    assert sorted(contents.withheld) == sorted(secret)


def test_file_that_is_asked_for_goes_along_to_the_lanes_but_a_hidden_one_never(workspace):
    for name in ("holidays [2026].csv", "tokens.json", ".env"):
        workspace.write(name, "x")
    workspace.write(".sweepfleetignore", "!holidays*.csv\n!tokens.json\n!.env")

    with stored_project(deployed(workspace).url, overrides=False) as project:
        assert sorted(unzipped(bundle.pack(project))) == ["fleet.py", "holidays [2026].csv", "tokens.json"]


def test_bundle_that_is_too_large_is_refused_with_its_largest_files(workspace):
    workspace.write("vocabulary.txt", "x" * bundle.MAX_BUNDLE_BYTES)

    with pytest.raises(SweepfleetError, match=r"may hold 20.*The largest files are vocabulary.txt \(20"):
        deployed(workspace)


def test_bundle_is_named_by_its_content_and_its_settings(workspace):
    first = deployed(workspace).url
    os.utime(workspace.folder / "fleet.py", (0, 0))
    assert deployed(workspace).url == first

    workspace.configure(limits={"sweeps": 3})
    second = deployed(workspace).url
    workspace.write_fleet(trials=5)

    assert len({first, second, deployed(workspace).url}) == len(workspace.store.names("bundles")) == 3


def test_loaded_bundle_is_the_same_fleet_whatever_became_of_the_project(workspace, monkeypatch, s3_server):
    workspace.configure(store=s3_server.new_store_url(), limits={"node_cache": "1GB", "node_wait": "5m", "sweeps": 2})
    workspace.write("src/scales.py", "SCALE = 2")
    workspace.write_fleet(USES_HELPER.format(module="scales"))
    monkeypatch.syspath_prepend(workspace.folder / "src")
    original, url = workspace.spec(), deployed(workspace).url
    workspace.write("src/scales.py", "SCALE = 3")
    monkeypatch.setenv("SWEEPFLEET_LIMITS__SWEEPS", "7")

    with stored_project(url, overrides=False) as project:
        assert BatchSpec(project, Request()).identity.parts == original.identity.parts
        assert project.settings == original.settings
    with stored_project(url, overrides=True) as project:
        assert (project.settings.limits.sweeps, project.settings.limits.node_wait) == (7, 300)


@pytest.mark.parametrize("config", ["aws-s3", "kuberay"])
def test_cluster_config_travels_as_its_node_types_alone(workspace, config):
    text = cluster_configs.render(config, "test")["cluster.yaml"] + "\npassword: swordfish\n"
    file = workspace.write("cluster.yaml", text)
    workspace.configure(cluster={"config": "cluster.yaml"})

    with stored_project(deployed(workspace).url, overrides=False) as project:
        assert read_cluster_file(project.settings.cluster.config) == read_cluster_file(file)
        assert not any(b"swordfish" in each.read_bytes() for each in project.root.rglob("*") if each.is_file())


@pytest.mark.parametrize(("module", "cause"), [("local", "listed in .gitignore"), ("credentials", "like a secret")])
def test_fleet_that_needs_a_file_which_is_left_out_is_refused(workspace, module, cause):
    workspace.write(f"{module}.py", "SCALE = 2")
    workspace.write(".gitignore", "local.py")
    workspace.write_fleet(USES_HELPER.format(module=module))

    with pytest.raises(SweepfleetError, match=f"needs {module}.py, which .*{cause}"):
        deployed(workspace)


def test_script_that_runs_its_fleet_on_import_starts_no_second_batch(workspace, monkeypatch):
    file = workspace.folder / "fleet.py"
    file.write_text(file.read_text() + "\nif 'ON_THE_HEAD' in os.environ: sf.run(fleet)")
    url = deployed(workspace).url
    monkeypatch.setenv("ON_THE_HEAD", "1")

    with pytest.raises(SweepfleetError, match="__main__"), stored_project(url, overrides=False):
        pass


def test_store_that_cannot_be_seen_and_a_damaged_bundle_are_named(workspace):
    url = deployed(workspace).url
    workspace.store.replace(f"bundles/{url.rpartition('/')[2]}", b"half")
    with pytest.raises(SweepfleetError, match="missing or damaged"), stored_project(url, overrides=True):
        pass

    (workspace.folder / ".sweepfleet").rename(workspace.folder / "elsewhere")
    with pytest.raises(SweepfleetError, match=r"\.sweepfleet cannot be seen"), stored_project(url, overrides=True):
        pass


def test_secret_variables_come_from_the_environment_of_whoever_loads_the_bundle(workspace, monkeypatch):
    plain = {"OMP_NUM_THREADS": "4", "TOKENIZERS_PARALLELISM": "false", "TRACKER": "http://tracker:5000/runs"}
    secret = {"WANDB_API_KEY": "swordfish", "DB": "postgres://me:swordfish@db/x", "ID": "swordfish0123456789abcdef"}
    workspace.configure(cluster={"runtime_env": {"env_vars": plain | secret}})
    stored = deployed(workspace)

    assert stored.secret_variables == ("DB", "ID", "WANDB_API_KEY")
    [content] = [workspace.store.read_bytes(file.path) for file in workspace.store.walk("bundles")]
    assert not any(b"swordfish" in each for each in unzipped(content).values())
    with pytest.raises(SweepfleetError, match="needs DB, ID, WANDB"), stored_project(stored.url, overrides=True):
        pass
    for name, value in secret.items():
        monkeypatch.setenv(name, value)
    with stored_project(stored.url, overrides=True) as project:
        assert project.settings.cluster.runtime_env == {"env_vars": plain | secret}


def test_login_in_a_package_url_is_refused_and_never_quoted():
    index = "--extra-index-url https://me:{}@packages.invalid/simple"
    allowed = [index.format("${PASSWORD}"), "git+ssh://git@host.invalid/model.git"]
    assert without_secrets({"pip": allowed})[0]["pip"]["packages"] == allowed

    with pytest.raises(SweepfleetError, match=r"runtime_env.pip has a URL with a login") as refusal:
        without_secrets({"pip": [index.format("swordfish")]})
    said = redacted(f"{refusal.value} {index.format('swordfish')} hunter2", {"env_vars": {"TOKEN": "hunter2"}})
    assert "swordfish" not in said
    assert "hunter2" not in said


def test_order_keeps_the_types_of_keys_and_params(store, tmp_path):
    keys = {"code": "007", "store": 7, "share": 0.1, "price": Decimal("1.5"), "open": True, "none": None, "blank": ""}
    params = {"day": date(2026, 1, 31), "at": datetime(2026, 1, 31, 8)}
    request = Request([keys], params=params, force=True, priority=3, finish_by=1_800_000_000.5)

    place_request(store, "batch", "the bundle", request)
    url, received = read_request(store, "batch", tmp_path)

    assert (url, received) == ("the bundle", request)
    assert list(map(type, received.subsets[0].values())) == list(map(type, keys.values()))
