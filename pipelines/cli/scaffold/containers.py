"""A Dockerfile, a compose file and Dagster's settings, for running the projects in production."""

import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import yaml

from pipelines.config.registry import extra_for
from pipelines.core.config import Config
from pipelines.core.errors import UsageError

OWN_FILES = (
    "Dockerfile",
    "Dockerfile.dockerignore",
    "compose.yaml",
    "deploy/dagster.yaml",
    "deploy/workspace.yaml",
)

_DISTRIBUTION = "dagster-sql-pipelines"
_HOME = "/opt/dagster"
_CODE_PORT = 4000

_DOCKERFILE = """\
FROM python:{python}-slim

# dbt installs some packages with git.
RUN apt-get update && apt-get install -y --no-install-recommends git && rm -rf /var/lib/apt/lists/*
{copy_wheel}RUN pip install --no-cache-dir {requirement}

RUN useradd --create-home --uid 1000 dagster && install -d -o dagster /app {home} {home}/storage
USER 1000
ENV HOME=/home/dagster DAGSTER_HOME={home} PIPELINES_ENV={env} PIPELINES_CONFIG={config}
COPY --chown=dagster deploy/dagster.yaml deploy/workspace.yaml {home}/
COPY --chown=dagster . /app
WORKDIR /app

# Installs dbt and npm packages and compiles, so that no run needs a package hub. It needs no secrets.
RUN pipelines prepare
{data_folders}
CMD {command}
"""

_NEVER_IN_THE_IMAGE = """\
.git
**/.env*
**/.df-credentials.json
**/profiles.yml
**/.pipelines
**/.venv
**/venv
**/*.duckdb*
**/node_modules
**/dbt_packages
"""

_INSTANCE = {
    "storage": {
        "postgres": {
            "postgres_db": {
                "hostname": {"env": "DAGSTER_POSTGRES_HOST"},
                "port": {"env": "DAGSTER_POSTGRES_PORT"},
                "username": {"env": "DAGSTER_POSTGRES_USER"},
                "password": {"env": "DAGSTER_POSTGRES_PASSWORD"},
                "db_name": {"env": "DAGSTER_POSTGRES_DB"},
                "scheme": "postgresql+psycopg2",  # SQLAlchemy 2.1 would pick a driver that Dagster lacks
            }
        }
    },
    "run_monitoring": {"enabled": True},
    "telemetry": {"enabled": False},
}


def container_files(config: Config, package: str | None) -> dict[str, bytes]:
    """`package` is the wheel or URL that the image installs; by default, where this copy came from."""
    for name, project in config.projects.items():
        if not project.path.is_relative_to(config.root):
            raise UsageError(
                f"{config.file}: projects.{name} is outside this folder, so the image cannot hold it. "
                f"Move {config.file.name} above all of its projects."
            )
    data_folders = _data_folders(config)
    drivers = filter(None, (extra_for(engine.type) for engine in config.engines.values()))
    extras = ",".join(sorted({"postgres", *drivers}))  # Dagster's own storage is in PostgreSQL
    packages = sorted({package for engine in config.engines.values() for package in engine.packages})
    source, wheels = _source(package)
    code = ["dagster", "api", "grpc", "-h", "0.0.0.0", "-p", str(_CODE_PORT), "-m", "pipelines.location"]
    dockerfile = _DOCKERFILE.format(
        python=f"{sys.version_info.major}.{sys.version_info.minor}",
        copy_wheel="".join(f"COPY {name} /opt/wheels/\n" for name in wheels),
        requirement=shlex.join([f"{_DISTRIBUTION}[{extras}]{source}", *packages]),
        home=_HOME,
        env=json.dumps(config.env),
        config=json.dumps(f"/app/{config.file.name}"),
        data_folders=f"RUN {shlex.join(['mkdir', '-p', *data_folders])}\n" if data_folders else "",
        command=json.dumps(code),
    )
    key_files = [
        f"{Path(path).relative_to(config.root).as_posix()}\n"
        for engine in config.engines.values()
        for key in engine.secret_file_keys
        if (path := getattr(engine, key, None)) and Path(path).is_relative_to(config.root)
    ]
    server = {"host": "code", "port": _CODE_PORT, "location_name": "pipelines"}
    return {
        "Dockerfile": dockerfile.encode(),
        **_ignore_file(config.root, _NEVER_IN_THE_IMAGE + "".join(key_files)),
        "compose.yaml": _yaml(_compose(config, code, data_folders)),
        "deploy/dagster.yaml": _yaml(_INSTANCE),
        "deploy/workspace.yaml": _yaml({"load_from": [{"grpc_server": server}]}),
        **wheels,
    }


def _ignore_file(root: Path, patterns: str) -> dict[str, bytes]:
    theirs = root / ".dockerignore"
    if not theirs.is_file():
        return {theirs.name: patterns.encode()}
    # Docker reads a file of this name in place of the team's own.
    return {"Dockerfile.dockerignore": theirs.read_bytes() + f"\n{patterns}".encode()}


def _data_folders(config: Config) -> list[str]:
    """The folders of local engines' files. Each needs a volume, or its tables would go with the container."""
    code_folders = [config.root, *(project.path for project in config.projects.values())]
    folders = set()
    for name, engine in config.engines.items():
        if file := getattr(engine, "path", None):
            inside = file.is_relative_to(config.root)
            if any(code.is_relative_to(file.parent) for code in code_folders):
                raise UsageError(
                    f"{config.file}: engine '{name}' keeps {file.name} beside the code, where no volume can "
                    f'hold it. Under [env.{config.env}.engines.{name}], set path = "data/{file.name}".'
                )
            folders.add(Path("/app", file.parent.relative_to(config.root)) if inside else file.parent)
    return sorted(folder.as_posix() for folder in folders)


def _compose(config: Config, code: list[str], data_folders: list[str]) -> dict[str, Any]:
    password = "${DAGSTER_POSTGRES_PASSWORD:?choose a password for the Dagster database}"
    storage = {
        "DAGSTER_POSTGRES_HOST": "postgres",
        "DAGSTER_POSTGRES_PORT": "5432",
        "DAGSTER_POSTGRES_USER": "dagster",
        "DAGSTER_POSTGRES_PASSWORD": password,
        "DAGSTER_POSTGRES_DB": "dagster",
    }
    # Compose passes on a variable that has no value here, if it is set.
    own = {name: f"${{{name}:?}}" if required else None for name, required in config.variables.items()}
    data = {f"data_{number}": folder for number, folder in enumerate(data_folders, 1)}

    def service(command: list[str], after: list[str], **settings: Any) -> dict[str, Any]:
        return {
            "build": ".",
            "command": command,
            "environment": storage,
            "volumes": [f"run_logs:{_HOME}/storage"],
            "depends_on": {name: {"condition": "service_healthy"} for name in after},
            "init": True,
            "restart": "unless-stopped",
            **settings,
        }

    def healthcheck(*command: str) -> dict[str, Any]:
        return {"test": ["CMD", *command], "interval": "15s", "timeout": "30s", "start_period": "5m"}

    workspace = ["-w", f"{_HOME}/workspace.yaml"]
    return {
        "services": {
            "postgres": {
                "image": "postgres:17",
                "environment": {"POSTGRES_USER": "dagster", "POSTGRES_PASSWORD": password},
                "volumes": ["postgres:/var/lib/postgresql/data"],
                "healthcheck": healthcheck("pg_isready", "-h", "127.0.0.1", "-U", "dagster"),
                "restart": "unless-stopped",
            },
            "code": service(
                code,
                ["postgres"],
                environment={**storage, **own},
                env_file=[{"path": ".env", "required": False}],  # for those that the projects read
                volumes=[f"run_logs:{_HOME}/storage", *(f"{name}:{folder}" for name, folder in data.items())],
                healthcheck=healthcheck("dagster", "api", "grpc-health-check", "-p", str(_CODE_PORT)),
            ),
            "webserver": service(
                ["dagster-webserver", "-h", "0.0.0.0", "-p", "3000", *workspace],
                ["code"],
                ports=["127.0.0.1:3000:3000"],  # the UI has no login
            ),
            "daemon": service(["dagster-daemon", "run", *workspace], ["code"]),
        },
        "volumes": {name: {} for name in ("postgres", "run_logs", *data)},
    }


def _yaml(content: Mapping[str, Any]) -> bytes:
    unshared = json.loads(json.dumps(content))  # or else repeated tables become YAML anchors
    return yaml.safe_dump(unshared, sort_keys=False, allow_unicode=True, width=120).encode()


def _source(package: str | None) -> tuple[str, dict[str, bytes]]:
    """What follows the name in pip's requirement, and the wheel to copy into the image, if there is one."""
    if package is None:
        installed = distribution(_DISTRIBUTION)
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if not origin:
            return f"=={installed.version}", {}
        url = urlsplit(origin["url"])
        if url.scheme == "file":
            package = url2pathname(url.path)
        else:
            vcs = origin.get("vcs_info")
            package = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
    if "://" in package:
        return f" @ {package}", {}
    with tempfile.TemporaryDirectory() as scratch:
        wheel = Path(package)
        if wheel.is_dir():
            build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--disable-pip-version-check", "-w"]
            if not find_spec("pip") and (uv := shutil.which("uv")):  # its environments have no pip
                build = [uv, "build", "--wheel", "--python", sys.executable, "-o"]
            subprocess.run([*build, scratch, str(wheel.resolve())], capture_output=True)
            wheel = next(Path(scratch).glob("*.whl"), wheel)
        if not (wheel.is_file() and wheel.suffix == ".whl"):
            raise UsageError(
                f"The image needs a wheel of {_DISTRIBUTION}, and none could be had from {package}. "
                "Pass --package with a wheel's path or a git+https URL."
            )
        return f" @ file:///opt/wheels/{wheel.name}", {f"deploy/{wheel.name}": wheel.read_bytes()}
