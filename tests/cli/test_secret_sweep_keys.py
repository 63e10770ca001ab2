"""The search of test_secret_sweep.py, for the engines whose logins are keys."""

import base64
import json

import pytest

from tests.cli.test_secret_sweep import MARK, Site
from tests.support import servers
from tests.support.servers import rockset

pytestmark = pytest.mark.xdist_group("secret-sweep")

KEY = "{{ env_var('LOGIN') }}"
FILES = {
    "dbt/dbt_project.yml": "name: shop\nprofile: shop\n",
    "dbt/models/good.sql": f"{{{{ config(materialized='table') }}}} select length('{KEY}') as n",
    "dbt/models/bad.sql": f"{{{{ log(target, true) }}}} select 1 'https://example.com/?key={KEY}' from",
}


def open_site(folder, engine, login):
    site = Site(folder)
    site.variables["LOGIN"] = login
    projects = '\n[projects.models]\npath = "dbt"\nschema = "swept"\n'
    return site.write({**FILES, "pipelines.toml": servers.engines_toml(db=engine) + projects})


def test_bigquery(tmp_path, tmp_path_factory):
    with servers.database("bigquery", tmp_path_factory.mktemp("server")) as table:
        site = open_site(tmp_path, {**table, "token": {"env": "LOGIN"}}, f"ya29.{MARK}/+x")
        assert "1 built" in site.run("ci", status=1)
        pem = "\n".join(["-----BEGIN PRIVATE KEY-----", *[f"{'A' * 50}//{MARK}"] * 25, "-----END"])
        key = json.dumps({"private_key": pem, "token_uri": table["api_endpoint"]})
        for setting, value, status in (
            ("keyfile", key, 2),
            ("keyfile", base64.b64encode(key.encode()).decode(), 2),
            ("keyfile_json", key, 1),
        ):
            site.write({"pipelines.toml": servers.engines_toml(db={**table, setting: {"env": "LOGIN"}})})
            assert "keyfile_json" in site.run("debug", status=status, LOGIN=value)
    assert site.leaks == {}


def test_rockset(tmp_path, tmp_path_factory, monkeypatch):
    with servers.database("rockset", tmp_path_factory.mktemp("server")) as table:
        site = open_site(tmp_path, {**table, "api_key": {"env": "LOGIN"}}, key := f"{MARK}/+x")
        assert "apikey ***" in site.run("debug", status=1)  # the server quotes a wrong key
        monkeypatch.setattr(rockset, "API_KEY", key.lower())
        assert "1 built" in site.run("ci", status=1)
        assert "***" in site.run("dbt", "run", "--debug", status=1)
    assert site.leaks == {}


def test_a_key_that_only_a_dbt_adapter_knows(tmp_path, tmp_path_factory):
    with servers.database("dbt-postgres", tmp_path_factory.mktemp("server")) as table:
        site = open_site(tmp_path, {**table, "http_headers": {"X-Login": {"env": "LOGIN"}}}, f"{MARK}/+x")
        assert "1 built" in site.run("ci", status=1)
    assert site.leaks == {}
