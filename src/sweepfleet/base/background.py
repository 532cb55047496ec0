"""Work that goes on beside a block of code."""

import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def in_background(work: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `work` in a thread. When the block ends, set the event that `work` was given, and wait for it to return."""
    over = threading.Event()
    thread = threading.Thread(target=work, args=(over,), name=work.__name__, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def in_thread(call: Callable[[], T]) -> Future[T]:
    """Make a call that cannot be interrupted, in a thread that neither a cancel nor the exit has to wait for."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future
