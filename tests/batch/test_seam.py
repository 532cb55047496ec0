from unittest import mock

import pytest

from sweepfleet import SweepfleetError
from sweepfleet.orchestrator.lanes import seam


def test_the_installed_ray_is_the_one_that_the_seam_was_written_for():
    seam.check()

    changed = seam.inspect.getsource(seam.TuneController) + "self._actor_manager.something_new()"
    with mock.patch("inspect.getsource", return_value=changed), pytest.raises(SweepfleetError, match="has changed"):
        seam.check()
