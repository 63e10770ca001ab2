"""Runs the services of the generated compose file as processes that share nothing but PostgreSQL."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import yaml
from tenacity import retry, stop_after_delay, stop_any, wait_fixed

from pipelines.core.errors import UsageError
from pipelines.tools.dataform.nodejs import node_command
from tests.support import servers
from tests.support.servers.postgres import fresh
from tests.support.shop import PROJECTS, command, open_shop, total

PACKAGE = "--package=git+https://example.com/pipelines.git"
PRODUCTION = """
[engines.db]
type = "duckdb"

[env.prod.engines.db]
type = "postgres"
host = "127.0.0.1"
port = { env = "SHOP_PORT" }
user = { env = "SHOP_USER" }
password = { env = "SHOP_PASSWORD" }
dbname = { env = "SHOP_DBNAME" }

[streams."db/raw/orders"]

[schedules.often]
cron = "* * * * *"
select = "db/sales/orders+"
"""
LOCAL_PACKAGE = {
    "dbt/packages.yml": "packages: [{local: ../money}]",
    "money/dbt_project.yml": "name: money",
    "money/macros/cents.sql": "{% macro cents(column) %}{{ column }} * 100{% endmacro %}",
    "dbt/models/cents.sql": "select {{ money.cents('amount') }} as cents from {{ ref('orders') }}",
}


def compose_services(project):
    return yaml.safe_load((project.root / "compose.yaml").read_text())["services"]


@contextmanager
def running(arguments, folder, variables):
    with (folder / "service.log").open("w") as log:
        process = subprocess.Popen(
            arguments, cwd=folder, env=variables, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print((folder / "service.log").read_text()[-4000:])


def finished_runs(port):
    """The status of each finished run, with its tags' keys, as the webserver tells them."""
    query = """{ runsOrError(filter: {statuses: [SUCCESS, FAILURE]}) {
        ... on Runs { results { status tags { key } } } } }"""
    request = Request(
        f"http://127.0.0.1:{port}/graphql",
        json.dumps({"query": query}).encode(),
        {"Content-Type": "application/json"},
    )
    with build_opener(ProxyHandler({})).open(request, timeout=60) as reply:
        runs = json.load(reply)["data"]["runsOrError"]["results"]
    return [(run["status"], {tag["key"] for tag in run["tags"]}) for run in runs]


def test_a_sensor_and_a_schedule_complete_across_separate_services(project, postgres, tmp_path, monkeypatch):
    shop = open_shop(project, postgres).write({**LOCAL_PACKAGE, "pipelines.toml": PRODUCTION + PROJECTS})
    command(shop, "containerize", PACKAGE)
    cache = {"PIPELINES_CACHE_DIR": str(tmp_path / "image-cache")}
    shop.cold = True
    shop.cli("prepare", PIPELINES_ENV="prod", **cache)  # as the Dockerfile does, with no secret set

    secrets = {f"SHOP_{key.upper()}": str(postgres[key]) for key in ("port", "user", "password", "dbname")}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    shop.env = "prod"
    no_npm = tmp_path / "bin/npm"
    no_npm.parent.mkdir()
    no_npm.write_text("#!/bin/sh\nexit 1\n")
    no_npm.chmod(0o755)
    no_npm.with_name("node").symlink_to(node_command()[0])
    ports = {"4000": str(servers.free_port()), "3000": str(servers.free_port())}
    services, processes = compose_services(shop), []
    patiently = retry(
        stop=stop_any(stop_after_delay(400), lambda _: any(each.poll() is not None for each in processes)),
        wait=wait_fixed(1),
        reraise=True,
    )

    with fresh() as storage, ExitStack() as stack:
        values = {
            **secrets,
            "DAGSTER_POSTGRES_HOST": storage["host"],
            "DAGSTER_POSTGRES_PORT": str(storage["port"]),
            "DAGSTER_POSTGRES_USER": storage["user"],
            "DAGSTER_POSTGRES_PASSWORD": storage["password"],
            "DAGSTER_POSTGRES_DB": storage["dbname"],
        }

        def start(name, **image):
            home = Path(shutil.copytree(shop.root / "deploy", tmp_path / name))
            workspace = yaml.safe_load((home / "workspace.yaml").read_text())
            workspace["load_from"][0]["grpc_server"].update(host="127.0.0.1", port=int(ports["4000"]))
            (home / "workspace.yaml").write_text(yaml.safe_dump(workspace))
            here = {
                **ports,
                "0.0.0.0": "127.0.0.1",
                "/opt/dagster/workspace.yaml": str(home / "workspace.yaml"),
            }
            variables = {
                "PATH": os.pathsep.join([str(no_npm.parent), str(Path(sys.executable).parent)]),
                "HOME": str(home),
                "DAGSTER_HOME": str(home),
                **{variable: values[variable] for variable in services[name]["environment"]},
                **image,
            }
            arguments = [here.get(argument, argument) for argument in services[name]["command"]]
            processes.append(stack.enter_context(running(arguments, home, variables)))

        start("code", PIPELINES_CONFIG=str(shop.root), PIPELINES_ENV="prod", **cache)
        patiently(lambda: socket.create_connection(("127.0.0.1", int(ports["4000"]))).close())()
        start("webserver")
        start("daemon")

        @patiently
        def wait_for_run(started_by):
            runs = finished_runs(ports["3000"])
            assert any(started_by in tags for _, tags in runs)

        wait_for_run("dagster/sensor_name")
        wait_for_run("dagster/schedule_name")
        assert {status for status, _ in finished_runs(ports["3000"])} == {"SUCCESS"}
        assert patiently(total)(shop) == 50  # the schedule's next run may be replacing it


def test_missing_packages_say_what_to_run(project):
    with pytest.raises(UsageError, match="pipelines prepare"):
        open_shop(project).write(LOCAL_PACKAGE).build()


def test_secrets_reach_only_the_code_service_and_no_file(project, monkeypatch):
    monkeypatch.setenv("SHOP_PASSWORD", "pw-never-written")
    project.write({"pipelines.toml": PRODUCTION, ".dockerignore": "notes"})
    command(project, "containerize", PACKAGE)
    assert not any(b"pw-never" in file.read_bytes() for file in project.root.rglob("*") if file.is_file())
    services = compose_services(project)
    assert [name for name in services if "SHOP_PASSWORD" in services[name]["environment"]] == ["code"]
    assert {"notes", "**/.env*"} <= set((project.root / "Dockerfile.dockerignore").read_text().split())
    with pytest.raises(UsageError, match="already has Dockerfile"):
        command(project, "containerize", PACKAGE)


def test_duckdb_files_get_a_volume(project):
    project.write({"pipelines.toml": servers.engines_toml(db={"type": "duckdb", "path": "a.duckdb"})})
    with pytest.raises(UsageError, match="no volume can hold it"):
        command(project, "containerize", PACKAGE)
    project.write({"pipelines.toml": servers.engines_toml(db={"type": "duckdb", "path": "data/a.duckdb"})})
    command(project, "containerize", PACKAGE)
    assert "data_1:/app/data" in compose_services(project)["code"]["volumes"]
