import os
import threading

from sweepfleet.base.overrides import environment_set, steady_environment


def test_a_variable_is_not_removed_while_another_thread_reads_the_environment():
    block = environment_set(FOR_ONE_BLOCK="1")
    block.__enter__()
    ending = threading.Thread(target=block.__exit__, args=(None, None, None))

    with steady_environment:
        ending.start()
        ending.join(0.2)
        assert os.environ["FOR_ONE_BLOCK"] == "1"

    ending.join()
    assert "FOR_ONE_BLOCK" not in os.environ
