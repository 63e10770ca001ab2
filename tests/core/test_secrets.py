import base64
import html
import json
import shlex
from urllib.parse import quote, quote_plus

import pytest

from pipelines.core import secrets
from pipelines.core.errors import redacted
from pipelines.core.secrets import has_secret, redact, register_named_secrets, register_secret
from pipelines.engines.postgres.settings import PostgresSettings

SECRET = 'tr0ub4dor\'s "horse"\\battery/stäple'


@pytest.fixture(autouse=True)
def _no_other_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_secrets", [])
    monkeypatch.setattr(secrets, "_public", set(secrets._public))


def in_json(text):
    return json.dumps(text)[1:-1]


def test_a_secret_is_hidden_however_it_is_escaped():
    register_secret(SECRET)
    escapes = [
        *(str, str.upper, in_json, quote_plus, html.escape),
        lambda text: quote(text, safe=""),
        lambda text: text.replace("'", "''"),
        lambda text: text.replace('"', '""'),
        lambda text: repr(text)[1:-1],
        lambda text: repr(text.encode())[2:-1],
        lambda text: shlex.quote(text)[1:-1],
        lambda text: in_json(in_json(text.replace("'", "''"))),
        lambda text: quote(quote(text)),
        lambda text: text.encode().hex(),
    ]
    assert {redact(f"<{escape(SECRET)}>") for escape in escapes} == {"<***>"}
    for user in ("a", "al", "ali"):
        assert len(redact(base64.b64encode(f"{user}:{SECRET}".encode()).decode())) < 14


def test_what_is_left_of_a_cut_secret_is_hidden():
    register_secret(SECRET)
    register_secret(token := "tok_" + "0123456789abcdefghijklmnopqrstuvwxyz" * 2)
    register_secret(f"-----BEGIN KEY-----\n{'Ab1/' * 16}\n-----END KEY-----")
    assert redact(f"LINE 1: ...{SECRET[9:]}' and '{SECRET[:7]}...") == "LINE 1: ...***' and '***..."
    assert redact(f'column "{token[:63]}" near ...{token[10:30]}...') == 'column "***" near ...***...'
    assert redact(f"bad line {'Ab1/' * 16}") == "bad line ***"


def test_a_password_that_is_an_ordinary_word_leaves_ordinary_text_alone():
    PostgresSettings(host="db", user="shop_etl", password="shop_etl", dbname="shop")
    for password in ("postgres", "analytics", "x"):
        register_secret(password)
    plain = "Engine 'postgres': password authentication failed for user \"shop_etl\" in db/analytics/x"
    assert redact(plain) == plain
    assert not has_secret([plain, "postgres.internal"])
    assert has_secret(["postgres"])
    for text in ("password '%s'", "host=db password=%s", '{"password": "%s"}', "postgres://postgres:%s@db"):
        for password in ("postgres", "shop_etl", "analytics", "x"):
            assert redact(text % password) == text % "***"
    assert redact('invalid integer: "analytics"') == 'invalid integer: "***"'


def test_variables_are_secret_by_the_end_of_their_names():
    hidden = ["KAFKA_PASSWORD", "AWS_SECRET_ACCESS_KEY", "DBT_ENV_SECRET_GIT", "apiKey", "GH_TOKEN"]
    shown = ["TOKEN_LIMIT", "SORT_KEY", "PWD", "BYPASS"]
    register_named_secrets({name: f"{name}-1" for name in hidden + shown})
    register_named_secrets({"package": {"url": "postgres://al:in-a-url@db/shop"}})
    assert [name for name in hidden + shown if has_secret([f"{name}-1"])] == hidden
    assert redact("in-a-url") == "***"


def test_a_librarys_error_is_replaced_only_if_it_shows_a_secret():
    register_secret(SECRET)
    error = RuntimeError("it failed")
    assert redacted(error) is error
    error.__cause__ = ValueError(SECRET)
    assert "ValueError: ***" in str(redacted(error))


@pytest.mark.parametrize(
    "address",
    [
        "postgres://al:Zq7%40x9k@db/shop",
        "host=db user=al password=Zq7@x9k sslmode=require",
        "host=db password='Zq7@x9k'",
        "Server=db;Uid=al;Pwd={Zq7@x9k};",
        "https://example.com/v1?user=al&access_token=Zq7%40x9k&page=1",
    ],
)
def test_the_password_in_an_address_is_hidden_under_any_name(address):
    register_named_secrets({"CRM": address, "FILTER": "max_tokens=1500 and token_id=1600"})
    assert "Zq7" not in redact(address)
    assert redact("Zq7@x9k failed for al after 1500 or 1600") == "*** failed for al after 1500 or 1600"


@pytest.mark.parametrize("encode", [str, lambda text: base64.b64encode(text.encode()).decode()])
def test_a_private_key_is_hidden_under_any_name(encode):
    lines = ["Ab1/" * 16, "Cd2+" * 16]
    pem = "\n".join(["-----BEGIN PRIVATE KEY-----", *lines, "-----END PRIVATE KEY-----"])
    register_named_secrets({"GOOGLE_CREDENTIALS": (value := encode(json.dumps({"private_key": pem})))})
    assert has_secret([value])
    assert redact(f"No such file: {value}") == "No such file: ***"
    assert not any(line in redact(pem) for line in lines)
