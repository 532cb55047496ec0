"""However a value gets to `train`, an edit of it is seen, and nothing else is taken for one."""

import random
import runpy
import sys
import textwrap
import types

import pytest

from sweepfleet.orchestrator.fleet import bundle
from sweepfleet.orchestrator.fleet.identity import identify
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.search import Space

HEAD = """
import collections, contextlib, dataclasses, functools, importlib, json, os, random, sys, types
from pathlib import Path
import duckdb, numpy as np, pyarrow.csv, yaml
import sweepfleet as sf
from ray import tune
HERE = Path(__file__).parent
"""

# Each takes the expression IN at import, and its last line has the same value. @ makes a name unique, and ^ decorates.
CARRIERS = {
    "constant": "A@ = IN\nA@",
    "decorator": """
        R@ = {}
        def register@(function):
            R@[function.__name__] = function
            return function
        ^register@
        def mae():
            return IN
        R@["mae"]()""",
    "decorator with arguments": """
        R@ = collections.defaultdict(list)
        def tagged@(value):
            return lambda function: R@["all"].append(value)
        ^tagged@(IN)
        def unused@(): ...
        R@["all"][0]""",
    "registry object": """
        class Registry@:
            def __init__(self):
                self.found = {}
            def add(self, function):
                self.found["f"] = function
        r@ = Registry@()
        ^r@.add
        def f@():
            return IN
        r@.found["f"]()""",
    "singledispatch": """
        ^functools.singledispatch
        def f@(x): ...
        ^f@.register(int)
        def for_int@(x):
            return IN
        f@(0)""",
    "subclass hook": """
        class Base@:
            known = {}
            def __init_subclass__(cls):
                cls.known["one"] = cls
        class One@(Base@):
            value = IN
        Base@.known["one"].value""",
    "metaclass": """
        ALL@ = list()
        class Meta@(type):
            def __init__(cls, *arguments):
                ALL@.append(cls)
        class One@(metaclass=Meta@):
            value = IN
        ALL@[0].value""",
    "subclasses": "class Base@: ...\nclass One@(Base@):\n    value = IN\nBase@.__subclasses__()[0].value",
    "alias": "C@ = dict(a=0)\nalias@ = C@\nalias@['a'] = IN\nC@['a']",
    "alias of a part": "C@ = {'a': [np.zeros(1)]}\npart@ = C@['a'][0]\npart@ += IN\nint(C@['a'][0][0])",
    "bound method": "L@ = []\nadd@ = L@.append\nadd@(IN)\nL@[0]",
    "loop": "L@ = [dict(a=0)]\nfor each@ in L@:\n    each@['a'] = IN\ndel each@\nL@[0]['a']",
    "comprehension": "L@ = list()\n_ = [L@.append(each) for each in [IN]]\nL@[0]",
    "walrus": "_ = [(W@ := each) for each in [IN]]\nW@",
    "match": "match [IN]:\n    case [M@]: ...\nM@",
    "result of a method": "C@ = dict()\nold@ = C@.setdefault('a', IN)\nC@['a']",
    "global setter": "G@ = int()\ndef set@(value):\n    global G@\n    G@ = value\nset@(IN)\nG@",
    "setter of an argument": "N@ = types.SimpleNamespace()\ndef set@(to):\n    to.a = IN\nset@(N@)\nN@.a",
    "setter, then a copy": "C@ = dict()\ndef set@(v):\n    C@['a'] = v\nset@(IN)\nD@ = C@['a']\nset@(0)\nD@",
    "class setter": """
        class C@:
            a = int()
            ^classmethod
            def set(cls, value):
                cls.a = value
        done@ = C@.set(IN)
        C@.a""",
    "setattr": "^dataclasses.dataclass\nclass C@:\n    a: int = int()\nsetattr(C@, 'a', IN)\nC@.a",
    "function attribute": "def f@(): ...\nsetattr(f@, 'a', IN)\nf@.a",
    "default as a store": "def f@(v=None, kept=[]):\n    kept.append(v)\n    return kept[0]\nf@(IN)\nf@()",
    "closure": """
        def make@():
            kept = 0
            def put(value):
                nonlocal kept
                kept = value
            return put, lambda: kept
        put@, get@ = make@()
        put@(IN)
        get@()""",
    "globals": "V@ = int()\nglobals()['V@'] = IN\nV@",
    "generator's state": "G@ = random.Random()\nnone@ = G@.seed(IN)\nG@.getstate()[1][1]",
    "library's seed": "from random import seed as sow@\nsow@(IN)\nS@ = random.getrandbits(30)\nS@",
    "environment": "def set@(v):\n    os.environ['CARRIED@'] = str(v)\nset@(IN)\nint(os.environ['CARRIED@'])",
    "setter in a module": "import setter@\nsetter@.put(IN)\nsetter@.get()",
    "attribute of a module": "import setter@\nfrom setter@ import get as get@\nsetter@.KEPT = IN\nget@()",
}
OTHER_FILES = {
    "setter@.py": "KEPT = int()\ndef put(value):\n    global KEPT\n    KEPT = value\ndef get():\n    return KEPT",
}

# Each has the number IN in a file of its own.
ORIGINS = {
    "literal": ("IN", {}),
    "module": ("import m@\nm@.A", {"m@.py": "A = IN"}),
    "module by name": ("importlib.import_module('m' + str(@)).A", {"m@.py": "A = IN"}),
    "plug-in": (
        "from known@ import KNOWN as K@\nimport plugin@\nK@['f']()",
        {"known@.py": "KNOWN = dict()", "plugin@.py": "import known@\nknown@.KNOWN['f'] = lambda: IN"},
    ),
    "yaml": ("Y@ = yaml.safe_load((HERE / 'c@.yaml').read_text())\nY@['a']", {"c@.yaml": "a: IN"}),
    "open": ("json.load(open(os.path.join(os.path.dirname(__file__), 'conf', 'c@.json')))", {"conf/c@.json": "IN"}),
    "arrow": ("pyarrow.csv.read_csv(HERE / 'data/t@.csv')['a'][0].as_py()", {"data/t@.csv": "a\nIN\n"}),
    "duckdb": ("""duckdb.sql(f"select a from '{HERE}/t@.csv'").fetchall()[0][0]""", {"t@.csv": "a\nIN\n"}),
    "pattern": ("K@ = 'x'\nint((HERE / 'by@' / f'{K@}.tsv').read_text())", {"by@/x.tsv": "IN"}),
    "folder": ("int(next((HERE / 'all@').iterdir()).read_text())", {"all@/any": "IN"}),
    "file in a file": (
        "int((HERE / json.loads((HERE / 'i@.json').read_text())).read_text())",
        {"i@.json": '"far@/n.dat"', "far@/n.dat": "IN"},
    ),
}


def fleet_file(code="", train="train", prepare=None, space="{}"):
    arguments = f"train={train}, prepare={prepare}, space={space}"
    return f'{HEAD}{textwrap.dedent(code)}\nfleet = sf.Fleet("f", query="q", subsets=[], metric="m", {arguments})\n'


def identity_of(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    project = load_project(folder / "fleet.py")
    return project, identify(project.fleet, Space(project.fleet.space).describe(), project.root, project.import_paths)


def changed(tmp_path, files, values=(11, 12)):
    """Name the parts that differ when IN is edited. Without the edit, none may."""
    one, same, other = (
        identity_of(tmp_path / str(place), {name: text.replace("IN", str(value)) for name, text in files.items()})[1]
        for place, value in enumerate([values[0], *values])
    )
    assert one.parts == same.parts
    return {name for name in one.parts | other.parts if one.parts.get(name) != other.parts.get(name)}


def chain(origin, carriers):
    """Give the files of a project in which a number goes from its origin through the carriers to `train`."""
    files, lines, expression = {}, [], "IN"
    for number, (code, beside) in enumerate([ORIGINS[origin], *((CARRIERS[name], OTHER_FILES) for name in carriers)]):
        code = textwrap.dedent(code).replace("@", str(number)).replace("^", "@").replace("IN", expression)
        *statements, expression = code.splitlines()
        lines += statements
        files |= {name.replace("@", str(number)): text.replace("@", str(number)) for name, text in beside.items()}
    return files | {"fleet.py": fleet_file("\n".join([*lines, f"def train(config, data):\n    return {expression}"]))}


def drawn(seed):
    choose = random.Random(seed)
    return choose.choice(list(ORIGINS)), choose.sample(list(CARRIERS), choose.randint(1, 4))


@pytest.fixture(autouse=True)
def _no_trace(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for number in range(5):
        monkeypatch.setenv(f"CARRIED{number}", "")


@pytest.mark.parametrize(
    ("origin", "carriers"),
    [*(("literal", [name]) for name in CARRIERS), *((name, []) for name in ORIGINS), *map(drawn, range(30))],
    ids=str,
)
def test_an_edit_is_seen_however_the_value_is_carried(tmp_path, origin, carriers):
    assert changed(tmp_path, chain(origin, carriers))


@pytest.mark.parametrize(
    ("code", "train"),
    [
        ("def train(config, data):\n    return EPOCHS\nif __name__ == '__main__':\n    EPOCHS = IN", "train"),
        ("def train(config, data):\n    return globals()['mae']()\ndef mae():\n    return IN", "train"),
        ("[made] = [lambda config, data, a=a: a for a in [IN]]", "made"),
        (
            "def make(a):\n    class T(tune.Trainable):\n        b = a\n        def setup(s, c, d): ...\n    return T",
            "make(IN)",
        ),
        ("class T(tune.Trainable):\n    a = 1\n    def setup(self, config, data): ...\nT.a = IN", "T"),
        ("class T(tune.Trainable):\n    def setup(self, config, data): ...", "type('U', (T,), {'a': IN})"),
        ("def fit(c, d, a): ...", "functools.partial(fit, a=np.random.default_rng(IN))"),
        ("def fit(c, d, a): ...", "functools.partial(fit, a=np.array([None] * 999 + [IN] + [None] * 999))"),
        ("def fit(c, d, a): ...", "functools.partial(fit, a=pyarrow.table({'aIN': [1]}))"),
        ("def fit(c, d, a): ...", f"functools.partial(fit, a={'[' * 20}IN{']' * 20})"),
        ("class S:\n    __slots__ = ['a']\ns = S()\ns.a = IN\ndef fit(c, d, a): ...", "functools.partial(fit, a=s)"),
    ],
)
def test_an_edit_is_seen_however_train_is_made(tmp_path, code, train):
    assert changed(tmp_path, {"fleet.py": fleet_file(code, train)}) == {"train"}


def test_the_weights_of_a_model_in_a_partial_count(tmp_path):
    code = "import torch\ntorch.manual_seed(IN)\ndef fit(config, data, model): ..."

    for model in ("torch.nn.Linear(1, 1)", "torch.nn.Linear(1, 1).bfloat16()"):
        assert changed(tmp_path, {"fleet.py": fleet_file(code, f"functools.partial(fit, model={model})")}) == {"train"}


@pytest.mark.parametrize(
    ("code", "entry"),
    [
        ("class Net:\n    def forward(self):\n        return IN", "tune.choice([Net])"),
        ("class Net:\n    def forward(self):\n        return IN", "Net()"),
        ("A = np.ones(1) * IN", "tune.sample_from(lambda: A[0])"),
        ("A = IN", "tune.sample_from(lambda: [A for _ in 'a'])"),
        ("import helpers", "tune.choice([lambda: helpers.A])"),
        ("def a(): return b()\ndef b(): return c()\ndef c(): return IN", "tune.choice([functools.partial(a)])"),
    ],
)
def test_code_in_the_space_counts(tmp_path, code, entry):
    files = {"fleet.py": fleet_file(code, "lambda config, data: 0", space=f"{{'x': {entry}}}"), "helpers.py": "A = IN"}

    assert "space" in changed(tmp_path, files)


def test_what_a_script_sets_from_its_arguments_counts(tmp_path, monkeypatch):
    code = "EPOCHS = 1\ndef train(config, data):\n    return EPOCHS\n"
    script = tmp_path / "fleet.py"
    script.write_text(fleet_file(code) + "if __name__ == '__main__':\n    EPOCHS = int(sys.argv[1])\n    found(fleet)")
    seen = []

    for epochs in "223":
        monkeypatch.setattr(sys, "argv", ["fleet.py", epochs])
        runpy.run_path(str(script), {"found": lambda f: seen.append(identify(f, {}, tmp_path, []).parts)}, "__main__")

    assert seen[0] == seen[1] != seen[2]


def test_code_that_was_imported_before_an_edit_does_not_pass_for_the_new_code(tmp_path):
    before, after = (fleet_file(f"def train(config, data):\n    return {value}") for value in (1, 2))
    project, _ = identity_of(tmp_path, {"fleet.py": before})
    (tmp_path / "fleet.py").write_text(after)

    stale = identify(project.fleet, {}, project.root, project.import_paths)

    assert stale.parts["train"] != identity_of(tmp_path, {})[1].parts["train"]


def test_a_module_beside_the_project_counts(tmp_path):
    code = "sys.path.insert(0, str(HERE.parent / 'common'))\ndef train(config, data):\n    import shared_code"
    digests = set()

    for value in (1, 2):
        files = {"fleet.py": fleet_file(code), "../common/shared_code.py": f"A = {value}"}
        (tmp_path / "project").mkdir(exist_ok=True)
        digests.add(identity_of(tmp_path / "project", files)[1].parts["train"])

    assert len(digests) == 2


def test_defaults_and_base_classes_in_a_notebook_count(tmp_path, monkeypatch):
    def digest(default, inherited):
        monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
        cells = f"class A:\n    a = {inherited}\nclass B(A): ...\ndef train(config, data, b={default}):\n    return B.a"
        exec(fleet_file(cells).replace("HERE = Path(__file__).parent", ""), vars(notebook))
        return identify(notebook.fleet, {}, tmp_path, []).parts["train"]

    assert len({digest(1, 1), digest(1, 1), digest(2, 1), digest(1, 2)}) == 3


READS = """
def prepare(data):
    return pyarrow.csv.read_csv(HERE / "tables" / "holidays.csv")

def train(config, data):
    if (CONFIG := HERE / "model.yaml").exists():
        return yaml.safe_load(CONFIG.read_text())
"""
READ = {"fleet.py": fleet_file(READS, prepare="prepare"), "tables/holidays.csv": "a\n1", "model.yaml": "a: 1"}


@pytest.mark.parametrize(("name", "prepares_again"), [("tables/holidays.csv", True), ("model.yaml", False)])
def test_the_file_that_changed_is_named(tmp_path, name, prepares_again):
    _, before = identity_of(tmp_path, READ | {"tables/other.csv": "1"})
    _, after = identity_of(tmp_path, {name: "2", "tables/other.csv": "2"})

    assert [part for part in after.parts if after.parts[part] != before.parts[part]] == [name]
    assert (before.prepared_key("s", "r") != after.prepared_key("s", "r")) == prepares_again
    assert before.code != after.code


@pytest.mark.parametrize(
    ("path", "file"),
    [
        ("HERE / data.subset['table']", "emea.csv"),
        ("os.path.join(os.path.dirname(__file__), os.environ['TABLE'])", "emea.json"),
        ("HERE / data.subset['region'] / 'holidays.csv'", "emea/holidays.csv"),
    ],
)
def test_a_file_whose_name_is_known_only_at_run_time_counts(tmp_path, path, file):
    code = fleet_file(f"def train(config, data):\n    return open({path}).read()")
    _, before = identity_of(tmp_path, {"fleet.py": code, file: "1", "report.html": "1"})
    _, after = identity_of(tmp_path, {file: "2", "report.html": "2"})

    assert [part for part in after.parts if after.parts[part] != before.parts[part]] == [file]


def test_a_bundle_has_the_files_that_are_read_and_the_same_digests(tmp_path):
    project, here = identity_of(tmp_path / "here", READ | {"tables/other.csv": "1"})

    bundle.unpack(bundle.pack(project), tmp_path / "there")

    assert identity_of(tmp_path / "there", {})[1].parts == here.parts
    assert not (tmp_path / "there/tables/other.csv").exists()


@pytest.mark.parametrize(
    ("use", "file"),
    [
        ("open(HERE / 'seen.txt', 'a'), (HERE / 'seen.txt').read_text()", "seen.txt"),
        ("OUT.open(mode='w'), OUT.read_text()", "out/scores.csv"),
        ("data.frame.to_csv(HERE / 'out' / f'{data.name}.csv')", "out/emea.csv"),
        ("keep(HERE / 'kept.json')", "kept.json"),
        ("unknown(HERE / 'train.log')", "train.log"),
        ("STOP.exists(), os.path.isfile(STOP)", "stop"),
        ("config['data'], {'model': 1}, 'model'", "data/sales.csv"),
        ("torch.save(1, Path(tempfile.mkdtemp(), 'model.pt'))", "model.pt"),
        ("(HERE / 'credentials.json').read_text()", "credentials.json"),
    ],
)
def test_a_file_that_is_written_or_only_looked_for_does_not_count(tmp_path, use, file):
    code = "OUT = HERE / 'out/scores.csv'\nSTOP = HERE / 'stop'\ndef keep(to):\n    to.write_text('')\n"

    assert not changed(tmp_path, {"fleet.py": fleet_file(f"{code}def train(config, data):\n    {use}"), file: "IN"})


def test_a_file_counts_although_checkpoints_have_its_name(tmp_path):
    code = """
    def train(config, data):
        with tempfile.TemporaryDirectory() as folder:
            torch.save(torch.load(HERE / "model.pt"), Path(folder, "model.pt"))
    """

    assert changed(tmp_path, {"fleet.py": fleet_file(code), "model.pt": "IN"}) == {"model.pt"}


def test_code_that_only_uses_what_train_does_is_free_to_change(tmp_path):
    files = {
        "fleet.py": fleet_file("import features, serving\ndef train(config, data):\n    return features.SCALE"),
        "features.py": "import numpy\nSCALE = numpy.ones(2)",
        "serving.py": "from features import SCALE\ndef predict():\n    return SCALE * IN",
    }

    assert not changed(tmp_path, files)
