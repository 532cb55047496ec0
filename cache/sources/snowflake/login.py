"""Finds a Snowflake connection's settings, in the connector's files and in the environment.

The connector can read the files itself, but only from where they were when it was imported, and
importing it costs a second that a batch with nothing to pull need not spend.
"""

import os
import re
import stat
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from sweepfleet.base.errors import did_you_mean
from sweepfleet.cache.sources.base import SourceError
from sweepfleet.cache.text import read_text

_PROVIDER = "workload_identity_provider"
_CREDENTIALS = ("password", "token", "private_key_file", "private_key_file_pwd", "token_file_path", _PROVIDER)
_PLACES = ("account", "user", "authenticator", "role", "warehouse", "database", "schema", "host", "port", "protocol")
# The names that the Snowflake CLI and connector 5 have for the same settings.
_ALIASES = {
    "private_key_path": "private_key_file",
    "private_key_passphrase": "private_key_file_pwd",
    "private_key_password": "private_key_file_pwd",
}
_SECRET = re.compile("password|passphrase|passcode|pwd|secret|token$|^private_key$")


@dataclass(frozen=True)
class Login:
    """The arguments with which to connect. They include secrets, so a Login is never stored or sent."""

    name: str
    settings: Mapping[str, Any] = field(repr=False)

    @property
    def time_zone(self) -> str | None:
        """The zone that the connection sets for its sessions, if it sets one."""
        parameters = {key.upper(): value for key, value in self.settings.get("session_parameters", {}).items()}
        return self.settings.get("timezone") or parameters.get("TIMEZONE")

    def identity(self) -> dict[str, str]:
        # With no role named, the user's default role decides which rows are visible.
        keys = ("account", "database", "schema", "role" if self.settings.get("role") else "user")
        names = {key: str(self.settings.get(key, "")) for key in keys}
        names |= {"timezone": self.time_zone} if self.time_zone else {}
        return {key: name if name.startswith('"') else name.upper() for key, name in names.items()}

    def redact(self, text: str) -> str:
        """Take the secrets, and the signatures of download addresses, out of a message."""
        for key, value in self.settings.items():
            if _SECRET.search(key) and value:
                text = re.sub(rf"(?<!\w){re.escape(str(value))}(?!\w)", "***", text)
        return re.sub(r"\?\S*=\S*", "", text)


def find_login(connection: str | None) -> Login:
    """Give the named connection, or else the default one, or else the one that SNOWFLAKE_* variables describe."""
    folder = _config_folder()
    config = _read(folder / "config.toml")
    connections = _read(folder / "connections.toml") or config.get("connections", {})
    if inline := os.environ.get("SNOWFLAKE_CONNECTIONS"):
        connections = _parse(inline, "SNOWFLAKE_CONNECTIONS")
    connections = {name: table for name, table in connections.items() if isinstance(table, dict)}
    chosen = connection or os.environ.get("SNOWFLAKE_DEFAULT_CONNECTION_NAME") or config.get("default_connection_name")
    name = chosen or "default"

    own = _from_environment(f"SNOWFLAKE_CONNECTIONS_{re.sub(r'[^A-Z0-9]', '_', name.upper())}_", _PLACES)
    if name in connections or "account" in own:
        # General variables add credentials only: a stray SNOWFLAKE_HOST must not send them elsewhere.
        written = connections.get(name, {})
        if "private_key" not in written:
            written = {_ALIASES.get(key, key): value for key, value in written.items()}
        settings = _credentials_for(written | own) | written | own
    elif not chosen and os.environ.get("SNOWFLAKE_ACCOUNT"):
        settings = _from_environment("SNOWFLAKE_", _PLACES) | own
    else:
        known = f" It has: {', '.join(connections)}." if connections else ""
        raise SourceError(
            f'There is no Snowflake connection "{name}" in {folder / "connections.toml"}.'
            f"{did_you_mean(name, connections)}{known} Add a [{name}] table to it"
            + ("." if chosen else ", or set SNOWFLAKE_ACCOUNT, SNOWFLAKE_USER and SNOWFLAKE_PRIVATE_KEY_FILE.")
        )
    if not settings.get("account"):
        raise SourceError(f'The Snowflake connection "{name}" has no account. Add account = "myorg-myaccount" to it.')
    if "private_key_file" in settings:
        settings["private_key_file"] = str(Path(settings["private_key_file"]).expanduser())
        settings.setdefault("authenticator", "SNOWFLAKE_JWT")
    elif not settings.keys() & {"password", "private_key"}:
        # With no authenticator named, the connector asks for a password.
        if _PROVIDER in settings:
            settings.setdefault("authenticator", "WORKLOAD_IDENTITY")
        elif settings.keys() & {"token", "token_file_path"}:
            settings.setdefault("authenticator", "PROGRAMMATIC_ACCESS_TOKEN")
    if str(settings.get("authenticator")).upper() != "WORKLOAD_IDENTITY":
        settings.pop(_PROVIDER, None)
    return Login(name, settings)


def _credentials_for(settings: Mapping[str, Any]) -> dict[str, str]:
    """Give the general variables that a connection lacks. One that has a way to sign in keeps to it."""
    found = _from_environment("SNOWFLAKE_", ())
    if "private_key_file" in settings:
        return {key: value for key, value in found.items() if key == "private_key_file_pwd"}
    if settings.keys() & {"password", "token", "token_file_path", "private_key"}:
        found = {key: value for key, value in found.items() if key == _PROVIDER and "authenticator" in settings}
    return {key: value for key, value in found.items() if _PROVIDER not in settings or key.startswith("token")}


def _from_environment(prefix: str, more_keys: tuple[str, ...]) -> dict[str, str]:
    values = {key: os.environ.get(prefix + key.upper()) for key in (*_ALIASES, *_CREDENTIALS, *more_keys)}
    return {_ALIASES.get(key, key): value for key, value in values.items() if value}


def _config_folder() -> Path:
    home = Path(os.environ.get("SNOWFLAKE_HOME", "~/.snowflake")).expanduser()
    usual = platformdirs.user_config_path("snowflake", appauthor=False)
    return usual if usual.exists() and not home.exists() else home


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    if os.name == "posix" and path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise SourceError(f"Others can write to {path}, and so redirect your sign-in. Run: chmod 600 {path}")
    return _parse(read_text(path), str(path))


def _parse(text: str, where: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SourceError(f"{where} is not valid TOML: {error}.") from None
