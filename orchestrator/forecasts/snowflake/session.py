"""A Snowflake target's session: it retries what may pass, waits for a table's lock, and can be cancelled."""

import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import replace
from typing import Any, TypeVar

import tenacity

from sweepfleet.base.background import in_thread
from sweepfleet.cache.sources.base import CANCEL_POLL, SourceError, TransientError, raise_if_cancelled
from sweepfleet.cache.sources.snowflake import sessions
from sweepfleet.cache.sources.snowflake.login import find_login
from sweepfleet.orchestrator.forecasts.base import TargetError
from sweepfleet.orchestrator.forecasts.snowflake.sql import quoted

T = TypeVar("T")

BACK_OFF = tenacity.wait_exponential(multiplier=1, max=15)
# In seconds. Snowflake's own default is 12 hours for each statement.
LOCK_TIMEOUT, LOCK_PATIENCE = 120, 1800
# A statement that takes longer is said to wait, and a cancel aborts it. A quicker one is left to end.
QUICK = 3

_TRIES = 5


class RefusedError(TargetError):
    """Snowflake refused a statement. Its reason is the `__cause__`."""


class TargetSession:
    """Its temporary stage and table are both named `scratch`."""

    def __init__(self, target: str, schema: Sequence[str], connection: str | None, cancel: threading.Event) -> None:
        self.scratch = ""
        self.waiting_for: str | None = None
        self._target, self._schema, self._connection, self._cancel = target, schema, connection, cancel
        self._session: sessions.Session | None = None

    def close(self, *, abort: bool = False) -> None:
        # The session has another schema now, so no query may have it. Its temporary objects end with it.
        if session := self._session:
            self._session = None
            sessions.discard(session, abort=abort)

    def run(self, sql: str, values: Sequence[str | None] | None = None, *, waits: bool = True) -> Any:
        """Run a statement, within `attempt`. Unless it `waits`, one that is not quick is aborted, and gives None."""
        assert self._session is not None
        cursor, began = self._session.cursor(), time.monotonic()
        running = in_thread(lambda: cursor.execute(sql, values))
        while not wait([running], CANCEL_POLL).done:
            if time.monotonic() - began > QUICK:
                if sql.startswith(("begin", "delete", "update", "alter")):
                    self._say_that_it_waits()
                if self._cancel.is_set() or not waits:
                    self.close(abort=True)
                    raise_if_cancelled(self._cancel)
                    return None
        return running.result()

    def roll_back(self) -> None:
        try:
            if self._session:
                self.run("rollback")
        except Exception:
            # The next DDL statement on this session would commit what was begun.
            self.close()

    def attempt(self, work: Callable[[], T]) -> T:
        """Do the work, from its start and in a new session if a fault may pass."""
        faults = 0

        def gives_up(state: tenacity.RetryCallState) -> bool:
            nonlocal faults
            if state.outcome and isinstance(state.outcome.exception(), sessions.LockedError):
                self._say_that_it_waits()
                return (state.seconds_since_start or 0) > LOCK_PATIENCE
            faults += 1
            return faults == _TRIES

        def pause(seconds: float) -> None:
            self._cancel.wait(seconds)
            raise_if_cancelled(self._cancel)

        retry = tenacity.retry_if_exception_type(TransientError)
        try:
            return tenacity.Retrying(pause, gives_up, BACK_OFF, retry, reraise=True)(lambda: self._in_session(work))
        except SourceError as error:
            raise TargetError(f"The target {self._target} cannot be written. {error}") from None
        finally:
            self.waiting_for = None

    def _say_that_it_waits(self) -> None:
        self.waiting_for = f"waiting to write {self._target}, whose lock another session may hold (see SHOW LOCKS)"

    def _in_session(self, work: Callable[[], T]) -> T:
        login = find_login(self._connection)
        try:
            if self._session is None:
                own = {name.upper(): value for name, value in login.settings.get("session_parameters", {}).items()}
                parameters = {"LOCK_TIMEOUT": LOCK_TIMEOUT} | own
                self._session = sessions.take(
                    replace(login, settings={**login.settings, "session_parameters": parameters})
                )
                self.scratch = f"SWEEPFLEET_LOAD_{uuid.uuid4().hex.upper()}"
                self.run(f"use schema {'.'.join(map(quoted, self._schema))}")
                self.run(f"create temporary stage {self.scratch}")
            return work()
        except sessions.FAULTS as error:
            explained = sessions.explain(error, login)
            if not isinstance(explained, sessions.BadValueError):
                self.close()
            if isinstance(explained, TransientError):
                raise explained from None
            raise RefusedError(
                f"The target {self._target} cannot be written. {explained} Check that its database and schema exist, "
                "that the connection has a warehouse, and that its role may create and alter the table, or, for a "
                "table that you made, select from it, insert and delete."
            ) from explained
