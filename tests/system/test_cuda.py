import pytest
import torch

from tests.support.workspace import Workspace

CODE = """
import torch

def train(config, data):
    note(data, devices=torch.cuda.device_count())
    numbers = torch.ones(4, device="cuda")
    if len(notes(data)) == 1:
        # A device-side assert, after which every CUDA call of this process fails.
        numbers[torch.tensor([9], device="cuda")].item()
    return {"loss": (numbers @ numbers).item()}
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_host_whose_gpu_state_is_spoilt_is_replaced_and_a_sound_one_is_kept(tmp_path):
    workspace = Workspace(tmp_path, ["emea"])
    workspace.write_fleet(CODE, trials=3, resources="sf.Resources(gpu=0.5)")

    workspace.run()

    spoilt, fresh, again = workspace.journal.read(devices=1)
    assert spoilt["pid"] != fresh["pid"] == again["pid"]
    assert [trial.score for trial in workspace.trials("emea")] == [None, 4, 4]


DETERMINISTIC = """
import torch

def train(config, data):
    peak = torch.cuda.max_memory_allocated()
    torch.use_deterministic_algorithms(Path(JOURNAL).exists())
    note(data, peak=peak)
    numbers = torch.ones(8192, 8192, device="cuda")
    return {"loss": (numbers @ numbers)[0, 0].item()}
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_later_trial_may_be_deterministic_and_has_a_peak_of_its_own(tmp_path):
    workspace = Workspace(tmp_path, ["emea"])
    code = DETERMINISTIC.replace("JOURNAL", repr(str(workspace.journal.file)))
    workspace.write_fleet(code, resources="sf.Resources(gpu=0.5)")

    workspace.run()

    assert [trial.score for trial in workspace.trials("emea")] == [8192, 8192]
    assert all(entry["peak"] < 4 * 8192**2 for entry in workspace.journal.read())
