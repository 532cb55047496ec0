from unittest import mock

import pytest

from sweepfleet import SweepfleetError
from sweepfleet.orchestrator.lanes.tune_adapter import controller


def test_the_installed_ray_is_the_one_that_the_tune_adapter_was_written_for():
    controller.check()

    changed = controller.inspect.getsource(controller.TuneController) + "self._actor_manager.something_new()"
    with mock.patch("inspect.getsource", return_value=changed), pytest.raises(SweepfleetError, match="has changed"):
        controller.check()
