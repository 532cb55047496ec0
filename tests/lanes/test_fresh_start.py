"""The same trials in a warm process and in a new one."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.lanes import shipping

HELPERS = """
import functools, logging
SEEN = []
logging.getLogger("helpers").addHandler(logging.NullHandler())

class Base: ...

@functools.lru_cache
def cached():
    return []
"""
FLEET = """
import functools, logging, os, pickle, random, subprocess, sys, threading, time, warnings
import builtins, calendar, datetime, decimal, locale, math, resource, signal
from concurrent.futures import ThreadPoolExecutor
import numpy as np, psutil
import sweepfleet as sf
import helpers

KEPT = {}

class Net(helpers.Base):
    layers = []

def closure():
    held = []
    return lambda: held

HELD = closure()

def look(model):
    import torch, tqdm

    threads = [type(each).__name__ for each in threading.enumerate() if not isinstance(each, tqdm.TMonitor)]
    project = [model, HELD(), KEPT, Net.layers, hasattr(Net, "cache"), helpers.SEEN, helpers.cached()]
    classes = [issubclass(Net, helpers.Base), type(pickle.loads(pickle.dumps(Net()))) is Net]
    process = [os.environ.keys() & {"NEW", "HOME"}, os.getcwd(), sys.path, threads, psutil.Process().children()]
    process.append(("error", None, Warning, None, 0) in warnings.filters)
    loggers = [(each.level, len(each.handlers)) for each in map(logging.getLogger, ("", "helpers", "new", "torch"))]
    libraries = [torch.ones(1).dtype, torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()]
    libraries += [torch.backends.cudnn.benchmark, torch.save.__module__]
    backends = torch.backends
    levels = [backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul]
    libraries += [[each.fp32_precision for each in levels], torch.get_float32_matmul_precision(), str(np.ones(1) / 3)]
    libraries += [backends.cudnn.allow_tf32, backends.cuda.flash_sdp_enabled(), backends.mkldnn.enabled]
    third = lambda: decimal.Decimal(1) / 3
    with ThreadPoolExecutor(1) as thread:
        process += [third(), thread.submit(third).result(), datetime.datetime.fromtimestamp(0), round(1.5)]
    process += [hasattr(builtins, "LEFT"), locale.setlocale(locale.LC_ALL), calendar.firstweekday(), math.floor(1.5)]
    process += [signal.alarm(0), resource.getrlimit(resource.RLIMIT_FSIZE), os.sched_getaffinity(0)]
    libraries += [repr(torch.nn.Linear(1, 1)), hasattr(torch.nn.Linear, 'left'), np.pi, math.tau]
    libraries += [hasattr(math, 'left')]
    first_draws = [random.Random(0).random(), np.random.RandomState(0).rand(), 0]
    seeded = [a == b for a, b in zip(first_draws, [random.random(), np.random.rand(), torch.initial_seed()])]
    return repr([project, classes, process, loggers, libraries, seeded])

def train(config, data, model):
    seen = look(model)
    import torch, tqdm
    MISCHIEF
    return seen

fleet = sf.Fleet("f", query="q", subsets=[], train=functools.partial(train, model=[]), space={}, metric="m")
"""
UNDONE = {
    "partial": "model.append(1)",
    "closure": "HELD().append(1)",
    "global": "KEPT['rows'] = data",
    "class": "Net.layers.append(1); Net.cache = 1",
    "module": "helpers.SEEN.append(1); helpers.cached().append(1)",
    "removed module": "helpers.SEEN.append(1); del sys.modules['json']",
    "environment": "os.environ['NEW'] = '1'; del os.environ['HOME']",
    "folder": "os.chdir(data); sys.path.append(data)",
    "logging": "logging.basicConfig(level=1); logging.getLogger('new').addHandler(logging.StreamHandler())",
    "warnings": "warnings.simplefilter('error'); import mpmath",
    "dtype": "torch.set_default_dtype(torch.float64)",
    "threads": "torch.set_num_threads(torch.get_num_threads() + 1)",
    "deterministic": "torch.use_deterministic_algorithms(True); torch.backends.cudnn.benchmark = True",
    "precision": "torch.backends.fp32_precision = 'tf32'",
    "precision of one operation": "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "precision, the old way": "torch.set_float32_matmul_precision('medium'); torch.backends.cudnn.allow_tf32 = False",
    "kernels": "torch.backends.cuda.enable_flash_sdp(False); torch.backends.mkldnn.enabled = False",
    "time zone": "os.environ['TZ'] = 'JST-9'; time.tzset()",
    "decimal": "decimal.getcontext().prec = 2; decimal.DefaultContext.prec = 3",
    "builtins": "builtins.LEFT = 1; builtins.round = int",
    "method": "torch.nn.Linear.extra_repr = lambda self: 'mine'; setattr(torch.nn.Linear, 'left', 1)",
    "constant": "np.pi = 3; math.tau = np.pi",
    "one name for another": "del math.tau; math.left = 1",
    "standard library": "math.floor = lambda x: 0",
    "locale": "locale.setlocale(locale.LC_ALL, 'C.UTF-8'); calendar.setfirstweekday(6); np.set_printoptions(2)",
    "alarm": "signal.alarm(100)",
    "limits": "resource.setrlimit(resource.RLIMIT_FSIZE, (10**9, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))",
    "affinity": "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
    "seeds": "random.seed(0); np.random.seed(0); torch.manual_seed(0)",
    "patch": "torch.save = closure",
    "child": "subprocess.Popen(['sleep', '60'])",
    "orphan": "subprocess.run('sleep 60 &', shell=True)",
    "pool": "KEPT['pool'] = ThreadPoolExecutor(); KEPT['pool'].submit(int)",
    "progress bar": "list(tqdm.trange(1))",
}
LASTING = {
    "thread": "threading.Thread(target=time.sleep, args=[60], daemon=True).start()",
}


def run(folder, *mischief):
    command = [sys.executable, Path(__file__).with_name("warm_process.py"), folder / "payload", *mischief]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def ship(folder, fleet, helpers):
    (folder / "helpers.py").write_text(helpers)
    (folder / "fleet.py").write_text(fleet)
    project = load_project(folder / "fleet.py")
    code = shipping.Code.of(project, {folder / "helpers.py": helpers.encode()}, same_machine=True).deliver(folder)
    (folder / "payload").write_bytes(pickle.dumps((code, shipping.dump(project.fleet.train, project, "train"))))


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    """Each trial looks around and then does its mischief. The first one has a new process."""
    folder, mischief = tmp_path_factory.mktemp("project"), UNDONE | LASTING
    lines = "\n    ".join(f"if config == {name!r}: {code}" for name, code in mischief.items())
    ship(folder, FLEET.replace("MISCHIEF", lines), HELPERS)
    return dict(zip(mischief, run(folder, *mischief), strict=True))


@pytest.mark.parametrize("mischief", UNDONE)
def test_the_next_trial_sees_what_the_first_saw_in_a_new_process(trials, mischief):
    results = list(trials.values())

    assert trials[mischief]["sound"]
    assert results[list(trials).index(mischief) + 1]["seen"] == results[0]["seen"]


def test_a_process_with_a_trial_s_thread_is_given_up(trials):
    assert not trials["thread"]["sound"]


def test_a_process_that_cannot_import_the_project_again_is_given_up(tmp_path):
    helpers = "import os, sys\nassert getattr(sys, 'imported_in', None) != os.getpid()\nsys.imported_in = os.getpid()"
    fleet = "import helpers, sweepfleet as sf\n" + FLEET.splitlines()[-1].replace(
        "functools.partial(train, model=[])", "lambda c, d: helpers.__name__"
    )
    ship(tmp_path, fleet, helpers)
    del sys.imported_in

    assert run(tmp_path, "none") == [{"seen": "helpers", "sound": False}]
