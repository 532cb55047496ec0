import pytest

from tests.support.chaos import VICTIMS, survive


@pytest.mark.slow
def test_a_batch_survives_the_death_of_each_of_its_parts(tmp_path, s3_server):
    """benchmarks/chaos.py is the long form, on both kinds of store."""
    kills, _, _ = survive(tmp_path, s3_server.new_store_url(), kills=len(VICTIMS), seed=1)

    assert kills == dict.fromkeys(VICTIMS, 1)
