"""Runs `pipelines dev`, or stock `dagster dev`, over a sample project."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import yaml
from dagster import DagsterInstance, RunsFilter

from pipelines.sensors.in_flight import UNFINISHED

BIN = Path(sys.executable).parent
CHECKOUT = Path(__file__).parents[1]


def variables(root: Path) -> dict[str, str]:
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("DAGSTER_", "PIPELINES_"))
    }
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    quiet = {"DO_NOT_TRACK": "1", "DAGSTER_DISABLE_TELEMETRY": "1"}
    return {**inherited, **quiet, "BENCHMARK_ROOT": str(root), "PYTHONPATH": str(CHECKOUT)}


def run(root: Path, *command: str | Path) -> float:
    """Returns the seconds that it took."""
    started = time.monotonic()
    done = subprocess.run(command, cwd=root, env=variables(root), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout[-2000:] + done.stderr[-2000:])
    return time.monotonic() - started


def prepare_stock(root: Path, target: dict[str, Any] | None = None) -> None:
    """`target` is that of dbt's profile, if it is not the DuckDB file."""
    retries = {"connect_attempts": 10, "retryable_exceptions": ["IOException"]}
    target = target or {"type": "duckdb", "path": str(root / "db.duckdb"), "retries": retries}
    (root / "project/profiles.yml").write_text(
        yaml.safe_dump({"bench": {"target": "t", "outputs": {"t": target}}})
    )
    # dagster-dbt asks dbt for its version in every run, and dbt would look for updates online.
    answer = f'[ "$1" = --version ] && echo {version("dbt-core")} || exec "{BIN / "dbt"}" "$@"'
    (root / "dbt").write_text(f"#!/bin/sh\n{answer}\n")
    (root / "dbt").chmod(0o755)
    run(root / "project", BIN / "dbt", "parse")


@dataclass
class Server:
    process: psutil.Process
    instance: DagsterInstance
    database: Path

    def wait_until_idle(self) -> None:
        while self.instance.get_runs_count(RunsFilter(statuses=UNFINISHED)):
            time.sleep(0.05)

    def cpu_seconds(self) -> float:
        return sum(
            sum(member.cpu_times()[:4]) for member in [self.process, *self.process.children(recursive=True)]
        )


@contextmanager
def _serving(root: Path, home: Path, command: list[str], extra: dict[str, str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (root / "server.log").open("w") as log:
        environment = {**variables(root), **extra}
        process = psutil.Popen(
            [*command, "--port", str(port)], cwd=root, env=environment, stdout=log, stderr=log
        )
    try:
        while process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.5)
        else:
            raise RuntimeError((root / "server.log").read_text())
        with DagsterInstance.from_config(str(home)) as instance:
            yield Server(process, instance, root / "db.duckdb")
    finally:
        family = process.children(recursive=True) if process.poll() is None else []
        process.terminate()
        with suppress(psutil.TimeoutExpired):  # stock `dagster dev` may never end after SIGTERM
            process.wait(15)
        for member in [process, *family]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


@contextmanager
def ours(root: Path, *options: str) -> Iterator[Server]:
    run(root, BIN / "pipelines", "sync", *options)
    with _serving(root, root / ".pipelines/dagster", [str(BIN / "pipelines"), "dev", *options], {}) as server:
        yield server


@contextmanager
def stock(root: Path, target: dict[str, Any] | None = None) -> Iterator[Server]:
    prepare_stock(root, target)
    run(root / "project", BIN / "dbt", "build")
    home = root / "dagster_home"
    home.mkdir()
    no_queue = {"module": "dagster.core.run_coordinator", "class": "DefaultRunCoordinator"}
    (home / "dagster.yaml").write_text(
        yaml.safe_dump({"telemetry": {"enabled": False}, "run_coordinator": no_queue})
    )
    command = [str(BIN / "dagster"), "dev", "--host", "127.0.0.1", "-m", "benchmarks.stock_definitions"]
    with _serving(root, home, command, {"DAGSTER_HOME": str(home)}) as server:
        yield server
