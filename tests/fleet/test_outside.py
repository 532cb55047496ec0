"""What training takes from outside the project."""

import ast
import json
import sys

import pytest

from sweepfleet.orchestrator.fleet.opened_files import FileNames
from tests.fleet.test_changed_code import fleet_file, identity_of


def install(folder, text, **origin):
    """Lay a package out as `pip install --target` does."""
    files = {
        "toolbox/__init__.py": text,
        "toolbox-1.dist-info/RECORD": f"toolbox/__init__.py,sha256={text.encode().hex()},1\n../../bin/toolbox,,\n",
        **({"toolbox-1.dist-info/direct_url.json": json.dumps(origin)} if origin else {}),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def differences(before, after):
    return [part for part in before.parts | after.parts if before.parts.get(part) != after.parts.get(part)]


@pytest.mark.parametrize("where", ["libraries", "project/vendor", "project"])
def test_a_library_is_known_by_its_metadata_wherever_it_lies(tmp_path, monkeypatch, where):
    install(tmp_path / where, "A = 1")
    monkeypatch.syspath_prepend(tmp_path / where)
    files = {"fleet.py": fleet_file("def train(config, data):\n    import toolbox, helpers"), "helpers.py": "A = 1"}

    _, identity = identity_of(tmp_path / "project", files)

    assert {file.name for file in identity.sources} == {"fleet.py", "helpers.py"}


def test_a_project_in_a_folder_named_site_packages_is_still_the_user_s(tmp_path):
    files = {"fleet.py": fleet_file("def train(config, data):\n    import helpers"), "helpers.py": "A = 1"}
    _, before = identity_of(tmp_path / "site-packages", files)

    assert differences(before, identity_of(tmp_path / "site-packages", {"helpers.py": "A = 2"})[1]) == ["train"]


@pytest.mark.parametrize(("origin", "changes"), [({"dir_info": {}}, ["the library toolbox"]), ({}, [])])
def test_a_library_counts_if_it_was_built_from_a_folder(tmp_path, monkeypatch, origin, changes):
    files, found = {"fleet.py": fleet_file("def train(config, data):\n    import toolbox")}, []
    for text in ("A = 1", "A = 2"):
        install(tmp_path / "libraries", text, **origin)
        monkeypatch.syspath_prepend(tmp_path / "libraries")
        found.append(identity_of(tmp_path / "project", files)[1])

    assert differences(*found) == changes


@pytest.mark.parametrize(
    ("read", "name", "counts"),
    [
        ("float(os.environ['RATE'])", "RATE", True),
        ("os.getenv('RATE', '1')", "RATE", True),
        ("os.environ.get('RATE')", "UNUSED", False),
        ("os.environ['TRACKER_API_KEY']", "TRACKER_API_KEY", False),
    ],
)
def test_a_variable_counts_if_a_value_that_train_uses_comes_from_it(tmp_path, monkeypatch, read, name, counts):
    code, found = f"A = {read}\nB = os.getenv('UNUSED')\ndef train(config, data):\n    return A", []
    for value in "12":
        monkeypatch.setenv(name, value)
        found.append(identity_of(tmp_path, {"fleet.py": fleet_file(code)})[1])

    assert differences(*found) == ([f"${name}"] if counts else [])
    assert (found[0].prepared_key("s", "r") != found[1].prepared_key("s", "r")) == counts


@pytest.mark.parametrize(
    ("use", "counts"),
    [
        ("open('SHARED/holidays.csv')", True),
        ("open(Path('SHARED') / 'holidays.csv')", True),
        ("""duckdb.sql("from 'SHARED/holidays.csv'")""", True),
        ("open('SHARED/holidays.csv', 'a'), open('SHARED/holidays.csv')", False),
    ],
)
def test_a_table_outside_the_project_counts_if_the_code_has_its_path(tmp_path, use, counts):
    code, found = fleet_file(f"def train(config, data):\n    {use}".replace("SHARED", str(tmp_path))), []
    for text in "12":
        (tmp_path / "holidays.csv").write_text(text)
        found.append(identity_of(tmp_path / "project", {"fleet.py": code})[1])

    assert differences(*found) == ([str(tmp_path / "holidays.csv")] if counts else [])


def test_finding_file_names_takes_steps_in_proportion_to_the_code(tmp_path):
    def steps(lines):
        text = "".join(f"a = a / 'x{n}'\nb{n + 1} = b{n} / a\nopen(b{n}, 'w')\n" for n in range(lines))
        calls = []
        sys.setprofile(lambda *_: calls.append(1))
        try:
            FileNames().add_code(tmp_path / "module.py", [ast.parse(text)])
        finally:
            sys.setprofile(None)
        return len(calls)

    assert steps(200) < 2.2 * steps(100)
