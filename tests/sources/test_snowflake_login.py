import pickle

import pytest

from sweepfleet.cache.sources import SnowflakeSource, SourceError
from sweepfleet.cache.sources.snowflake.login import find_login
from sweepfleet.cache.sql import Query

PROD = '[prod]\naccount = "acme"\nuser = "ann"\npassword = "hunter2"\ndatabase = "db"\nschema = "s"\nrole = "ml"\n'


@pytest.fixture
def write(no_snowflake_settings, tmp_path):
    def write(text, name="connections.toml", mode=0o600):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(mode)

    return write


def test_identity_says_where_rows_come_from_and_nothing_secret(write):
    write(PROD)
    source = SnowflakeSource("prod")
    source.check(Query("select :a", {"a": 1}))
    assert source.identity() == {"account": "ACME", "database": "DB", "schema": "S", "role": "ML"}
    assert b"hunter2" not in pickle.dumps(source)
    assert "hunter2" not in repr(find_login("prod"))


def test_users_share_an_identity_only_when_they_name_one_role(write):
    def identities(text):
        write(text + text.replace("prod", "other").replace("ann", "bob"))
        return SnowflakeSource("prod").identity(), SnowflakeSource("other").identity()

    ann, bob = identities(PROD)
    assert ann == bob
    ann, bob = identities(PROD.replace('role = "ml"\n', ""))
    assert ann != bob


def test_the_default_connection_may_be_chosen_in_config_toml_or_the_environment(write, monkeypatch):
    write(PROD + '[dev]\naccount = "sandbox"\n')
    write('default_connection_name = "prod"\n', "config.toml")
    assert SnowflakeSource(None).identity()["account"] == "ACME"
    monkeypatch.setenv("SNOWFLAKE_DEFAULT_CONNECTION_NAME", "dev")
    assert SnowflakeSource(None).identity()["account"] == "SANDBOX"


def test_general_variables_add_a_secret_but_only_a_connections_own_override_it(write, monkeypatch):
    write(PROD.replace('password = "hunter2"\n', ""))
    for name, value in {"PASSWORD": "sesame", "HOST": "elsewhere", "CONNECTIONS_PROD_ROLE": "admin"}.items():
        monkeypatch.setenv(f"SNOWFLAKE_{name}", value)
    settings = find_login("prod").settings
    assert (settings["password"], settings["role"], settings.get("host")) == ("sesame", "admin", None)


@pytest.mark.parametrize(
    ("text", "mode", "name", "message"),
    [
        (PROD, 0o600, "prd", r'no Snowflake connection "prd".*Did you mean "prod"'),
        (PROD, 0o600, None, "or set SNOWFLAKE_ACCOUNT"),
        (PROD, 0o666, "prod", "chmod 600"),
        (PROD.replace('account = "acme"\n', ""), 0o600, "prod", "has no account"),
        (PROD.replace('"hunter2"', "hunter2"), 0o600, "prod", r"not valid TOML.*line 4"),
    ],
    ids=["misspelt", "no default", "writable by others", "no account", "bad TOML"],
)
def test_bad_settings_are_found_without_a_network(write, text, mode, name, message):
    write(text, mode=mode)
    with pytest.raises(SourceError, match=message) as raised:
        SnowflakeSource(name).check(Query("select 1", {}))
    assert "hunter2" not in str(raised.value)


def test_messages_lose_secrets_and_signatures(write):
    write(PROD)
    message = "Bad value 'hunter2' for ann at /chunk/0?signature=abc&x=1 (403)"
    assert find_login("prod").redact(message) == "Bad value '***' for ann at /chunk/0 (403)"


@pytest.mark.parametrize(
    ("written", "variables", "authenticator", "provider"),
    [
        ("", {"TOKEN": "t"}, "PROGRAMMATIC_ACCESS_TOKEN", None),
        ("", {"TOKEN_FILE_PATH": "token"}, "PROGRAMMATIC_ACCESS_TOKEN", None),
        ("", {"TOKEN": "t", "PASSWORD": "p"}, None, None),
        ('authenticator = "oauth"', {"TOKEN": "t", "WORKLOAD_IDENTITY_PROVIDER": "AWS"}, "oauth", None),
        ("", {"WORKLOAD_IDENTITY_PROVIDER": "AWS"}, "WORKLOAD_IDENTITY", "AWS"),
        ("", {"CONNECTIONS_PROD_WORKLOAD_IDENTITY_PROVIDER": "OIDC", "TOKEN": "t"}, "WORKLOAD_IDENTITY", "OIDC"),
        ('workload_identity_provider = "GCP"', {"PRIVATE_KEY_FILE": "key"}, "WORKLOAD_IDENTITY", "GCP"),
        ('password = "p"', {"WORKLOAD_IDENTITY_PROVIDER": "AWS"}, None, None),
    ],
)
def test_the_way_to_sign_in_follows_from_the_credentials(
    write, monkeypatch, written, variables, authenticator, provider
):
    write(PROD.replace('password = "hunter2"', written))
    for name, value in variables.items():
        monkeypatch.setenv(f"SNOWFLAKE_{name}", value)
    settings = find_login("prod").settings
    assert (settings.get("authenticator"), settings.get("workload_identity_provider")) == (authenticator, provider)
