import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from sweepfleet.base.errors import CancelledError
from sweepfleet.cache.store.leases import Lease, Slots
from tests.support.waiting import wait_until

NEVER = threading.Event()
FOR_EVER = 3600


@contextmanager
def holder(store, contender):
    """Another process, which holds `contender` until it is killed."""
    program = f"""
import sys, threading
from sweepfleet.cache.store.leases import Lease, Slots
from sweepfleet.cache.store import Store
store = Store({store.url!r})
with {contender}.held(threading.Event()):
    print("held", flush=True)
    sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"held\n"
            yield process
        finally:
            process.kill()


def test_a_lease_has_one_holder_until_it_is_released(store):
    first, second = Lease(store, "x"), Lease(store, "x")

    assert first.try_acquire()
    assert not second.try_acquire()
    first.release()
    assert second.try_acquire()
    second.release()


def test_the_query_slot_of_a_killed_holder_comes_back_at_once(store):
    with holder(store, f"Slots(store, 'queries', 1, stall={FOR_EVER})") as process:
        assert not Lease(store, "queries/0").is_free()
        process.kill()
        process.wait()

        assert Lease(store, "queries/0").is_free()
        with Slots(store, "queries", 1).held(NEVER):
            assert not Lease(store, "queries/0").is_free()


def test_a_paused_holder_is_taken_over_and_does_not_take_the_lease_back(store):
    lease = Lease(store, "x")
    with holder(store, "Lease(store, 'x', stall=0.6)") as process:
        process.send_signal(signal.SIGSTOP)
        wait_until(lease.try_acquire)
        process.send_signal(signal.SIGCONT)
        process.stdin.close()
        process.wait()

    assert not Lease(store, "x").is_free()
    lease.release()


def test_no_more_than_the_count_hold_slots_over_all_users(store):
    inside, most = [], []

    def use(_):
        with Slots(store, "queries", 2).held(NEVER):
            inside.append(1)
            most.append(len(inside))
            if len(most) == 1:
                wait_until(lambda: len(most) > 1)
            time.sleep(0.05)
            inside.pop()

    with ThreadPoolExecutor(5) as threads:
        list(threads.map(use, range(5)))

    assert (len(most), max(most)) == (5, 2)


def test_a_waiter_can_be_cancelled(store):
    cancel = threading.Event()
    threading.Timer(0.1, cancel.set).start()

    with Lease(store, "x").held(NEVER), pytest.raises(CancelledError), Lease(store, "x").held(cancel):
        pass
