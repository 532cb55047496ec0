"""Signs in to Snowflake, keeps sessions for the next query, and sorts the connector's errors."""

import atexit
import os
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import snowflake.connector
from snowflake.connector import errors

from sweepfleet.base.values import key_of
from sweepfleet.cache.sources.base import BadQueryError, LoginRefusedError, SourceError, TransientError
from sweepfleet.cache.sources.snowflake.login import Login

# Versions 4 and 5 of the connector share no class for it.
Session: TypeAlias = Any

# What a statement may raise, and `explain` takes.
FAULTS = (errors.Error, OSError)

IS_VERSION_4 = snowflake.connector.__version__.startswith("4.")

_REQUEST_TRIES = 4
_FIRST_PAUSE = 1  # seconds


def _few_pauses() -> Iterator[int]:
    """Version 4 has no limit on tries. It asks for the next pause just before it sends a request again."""
    yield from (_FIRST_PAUSE * 2**n for n in range(_REQUEST_TRIES - 1))
    raise errors.OperationalError(f"The request failed {_REQUEST_TRIES - 1} times", send_telemetry=False)


# Left alone, both versions resend a statement for ever while the service answers 429 or 503.
_DEFAULTS: dict[str, Any] = (
    {"backoff_policy": _few_pauses}
    if IS_VERSION_4
    else {"retry_max_attempts": _REQUEST_TRIES, "enable_server_session_keep_alive_auto_detection": False}
)
# In MB. The usual 160 would make the chunks in flight most of a pull's memory.
_SESSION_DEFAULTS = {"CLIENT_RESULT_CHUNK_SIZE": 48}
# The connector's numbers for a session that it could not renew or that is closed, and Snowflake's for spent tokens.
_SESSION_ENDED = {250001, 250002, 290401, 390104, 390110, 390111, 390112, 390113, 390114, 390115, 390318}
_NO_SUCH_ACCOUNT = {290403, 290404}
_ARROW_CONVERSION = 252005
# A lock was not given in time, or too many statements wait for it.
_LOCKED = 625

_idle: defaultdict[str, list[Session]] = defaultdict(list)
_lock = threading.Lock()

warnings.filterwarnings("ignore", "`ReauthenticationRequest` currently subclasses", FutureWarning)


class BadValueError(SourceError):
    """A value does not fit its type, or breaks a constraint."""


class LockedError(TransientError):
    """Another session holds a table's lock."""


def take(login: Login) -> Session:
    """Give a session that runs nothing else until it is given back, so that cancelling it harms no other query."""
    with _lock:
        if idle := _idle[_key(login)]:
            return idle.pop()
    settings = _DEFAULTS | dict(login.settings)
    settings |= {
        "paramstyle": "qmark",
        "arrow_number_to_decimal": True,
        "session_parameters": _SESSION_DEFAULTS | settings.get("session_parameters", {}),
    }
    if not IS_VERSION_4 and "private_key_file_pwd" in settings:
        settings["private_key_password"] = settings.pop("private_key_file_pwd")
    try:
        session = snowflake.connector.connect(**settings)
    except Exception as error:  # A bad key file comes as whatever open() or cryptography raised.
        if _is_passing(error) and getattr(error, "errno", None) not in _NO_SUCH_ACCOUNT:
            raise TransientError(f"Snowflake could not be reached: {_message(error, login)}") from None
        raise LoginRefusedError(
            f'Signing in to Snowflake with the connection "{login.name}" failed: {_message(error, login)} '
            "Check its account, user, role and key, on the machine where the pull runs."
        ) from None
    # Handlers run last first, and this one must come before the connector's own, which warns.
    atexit.unregister(_close_idle)
    atexit.register(_close_idle)
    return session


def give_back(login: Login, session: Session) -> None:
    with _lock:
        _idle[_key(login)].append(session)


def discard(session: Session, *, abort: bool = False) -> None:
    """Close a session. With `abort`, first stop what it is running, which would go on costing credits."""
    if abort:
        with suppress(errors.Error):
            session.cursor().execute(f"select system$cancel_all_queries({int(session.session_id)})")
    with suppress(errors.Error):
        session.close(retry=False)


def explain(error: Exception, login: Login) -> SourceError:
    """Turn the error of a query or a download into one of ours, which can be pickled and holds no secret."""
    if getattr(error, "errno", None) in _SESSION_ENDED:
        # The others have been idle for longer still.
        _close_idle(_key(login))
        return TransientError(f"The Snowflake session has ended: {_message(error, login)}")
    if getattr(error, "errno", None) == _LOCKED:
        return LockedError(f"Another session holds the table's lock, and SHOW LOCKS names it: {_message(error, login)}")
    state = str(getattr(error, "sqlstate", ""))
    if state.startswith(("22", "23")):
        return BadValueError(f"Snowflake refused a value: {_message(error, login)}")
    if _is_passing(error):
        return TransientError(f"Snowflake did not answer: {_message(error, login)}")
    # SQL states of class 42 are faults of syntax or access, and 02000 is Snowflake's "object does not exist".
    kind = BadQueryError if state.startswith(("42", "02")) else SourceError
    return kind(f"Snowflake could not run the query: {_message(error, login)}")


def _is_passing(error: Exception) -> bool:
    if not isinstance(error, errors.Error):
        # The errors of requests, which version 4 lets through, are OSErrors with no errno.
        return isinstance(error, ConnectionError | TimeoutError) or (isinstance(error, OSError) and not error.errno)
    if error.sqlstate == "28000" or error.errno == _ARROW_CONVERSION or 390000 <= (error.errno or 0) < 400000:
        return False
    if isinstance(error, errors.ProgrammingError | errors.DataError | errors.IntegrityError | errors.NotSupportedError):
        return False
    # Version 5 gives an unreachable host and a wrong passphrase the same class and number.
    return type(error) is not errors.DatabaseError or bool(re.search("HTTP request|timed out|timeout", str(error)))


def _message(error: Exception, login: Login) -> str:
    return login.redact(str(error)).rstrip(". \n") + "."


def _key(login: Login) -> str:
    # With the process id, a forked child does not take up its parent's sessions.
    return key_of(os.getpid(), repr(sorted(login.settings.items())))


def _close_idle(key: str | None = None) -> None:
    with _lock:
        sessions = [session for each in ([key] if key else list(_idle)) for session in _idle.pop(each, [])]
    for session in sessions:
        discard(session)
