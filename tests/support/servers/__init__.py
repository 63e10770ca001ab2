"""Test servers. A module here that is named after an engine type joins the suite in tests/contract.

The module defines:

- `fresh(folder)`: a context manager that yields the `[engines.x]` table, as a dict, of a database that
  the test may write to. `folder` is the test's own. It starts its server on a free loopback port, once
  per process, and calls `unavailable` if that is not installed.
- `PARAMETER`: how the engine's SQL spells a parameter, with `{}` for its name.

To test a real service, put its table in PIPELINES_TEST_<TYPE> as JSON:

    PIPELINES_TEST_BIGQUERY='{"project": "my-sandbox"}' pytest tests/contract -k bigquery

The suite writes only to schemas whose names start with `contract_`, and drops them.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import tomlkit
from filelock import FileLock

from pipelines.config.registry import create_engine, engine_spec
from pipelines.config.registry import engine_types as installed_types

TOOLS = Path(__file__).parents[3] / ".tools"
# The types that the engine for any dbt adapter serves here. They are optional installs.
ADAPTER_TYPES = ["dbt-postgres", "snowflake", "spark", "trino"]


def engine_types():
    """Those that have an engine of their own."""
    here = Path(__file__).parent
    return [name for name in installed_types() if (here / f"{name}.py").exists() or (here / name).is_dir()]


def server_module(engine_type):
    return import_module(f"{__name__}.{engine_type.replace('-', '_')}")


def is_real_service(engine_type):
    return bool(os.environ.get(f"PIPELINES_TEST_{engine_type.upper()}"))


def database(engine_type, folder):
    """The module's `fresh`, unless the environment names a real service."""
    if real := os.environ.get(f"PIPELINES_TEST_{engine_type.upper()}"):
        return nullcontext({"type": engine_type, **json.loads(real)})
    return server_module(engine_type).fresh(folder)


def unavailable(reason):
    if os.environ.get("PIPELINES_TEST_NO_SKIP") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


def tool_environment(name, requirements, base_python=lambda: sys.executable):
    """The Python of an environment under .tools that has these packages. It is made on first use."""
    environment = TOOLS / name
    python, marker = environment / "bin/python", environment / "installed.txt"
    TOOLS.mkdir(exist_ok=True)
    with FileLock(TOOLS / f"{name}.lock"):
        if not (python.exists() and marker.exists() and tuple(marker.read_text().split()) == requirements):
            uv = [sys.executable, "-m", "uv", "--quiet", "--no-python-downloads"]
            subprocess.run([*uv, "venv", "--clear", "--python", base_python(), environment], check=True)
            subprocess.run([*uv, "pip", "install", "--python", python, *requirements], check=True)
            marker.write_text("\n".join(requirements))
    return python


def require_adapter(name):
    if not find_spec(f"dbt.include.{name}"):
        unavailable(f"dbt-{name} is not installed. `make adapters` or `make test-trino` installs it.")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def engines_toml(**tables):
    """The `[engines.x]` tables of a pipelines.toml."""
    return tomlkit.dumps({"engines": tables})


def open_engine(table, name="db"):
    return create_engine(name, engine_spec(table["type"]).settings.model_validate(table))
