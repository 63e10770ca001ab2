"""Runs a project's own @dataform/core in Node, and reports its errors."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipelines.core.config import ProjectConfig
from pipelines.core.errors import UsageError
from pipelines.core.secrets import redact
from pipelines.files import line_with
from pipelines.tools.dataform.nodejs import node_command
from pipelines.tools.dataform.packages import cache_folder, provide_packages
from pipelines.tools.dataform.settings import WORKFLOW_SETTINGS, read_workflow_settings

_ROOT = "/dataform-project"  # what modules.js calls the project's folder
_FRAME = re.compile(rf"{_ROOT}/(?!node_modules/|index\.js:1:1\b)(.+?):(\d+)")
# What an error quotes of a SQLX file: the line with bad syntax, or a name that is unknown.
_CULPRIT = re.compile(r'.+\.sqlx:\d+\n(.*\S.*)|ReferenceError: (\S+) is not|Error: Could not resolve "(.+)"')
_HARMLESS_VARIABLES = ("TZ", "LANG", "LC_ALL", "PATH", "HOME", "LD_LIBRARY_PATH", "SYSTEMROOT")
_START_SECONDS = 20
_MOST_ERRORS = 10
_HOUR = 3600


def compile_project(
    name: str, project: ProjectConfig, files: Sequence[str], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The compiled `graph`, its `tests`' tables, the other `inputs` it read, and when it `expires`."""
    folder = project.path
    if read_workflow_settings(folder).get("extension"):
        raise UsageError(f"{folder / WORKFLOW_SETTINGS}: compiler extensions are not supported. Remove it.")
    packages = provide_packages(name, project)
    inputs = {str(file): hashlib.sha256(file.read_bytes()).hexdigest() for file in packages.inputs}
    started = time.time()
    job = {
        **overrides,
        "folder": folder,
        "files": files,
        "core": packages.core,
        "packages": packages.installed,
        "localPackages": packages.local,
        "timeoutMs": min(max(1, round(project.compile_timeout * 1000)), 2**31),
    }
    result = _run_node(name, project, job)
    sys.stderr.write(redact(result["printed"]))
    if "timedOutIn" in result:
        raise _too_slow(name, project, _real_path(folder, result["timedOutIn"]))
    if result["errors"]:
        lines = list(dict.fromkeys(_describe(folder, error) for error in result["errors"]))
        more = [f"... and {len(lines) - _MOST_ERRORS} more."] if len(lines) > _MOST_ERRORS else []
        heading = f"Dataform project '{name}' does not compile. Correct these:"
        raise UsageError("\n  ".join([heading, *lines[:_MOST_ERRORS], *more]))
    cache = cache_folder()
    inputs.update(result["unlisted"])
    return {
        "graph": result["graph"],
        "tests": result["tests"],
        "inputs": {
            os.path.relpath(file, folder): digest
            for file, digest in inputs.items()
            if not Path(file).is_relative_to(cache)
        },
        "expires": (started // _HOUR + 1) * _HOUR if result["readsClock"] else None,
    }


def _run_node(name: str, project: ProjectConfig, job: Mapping[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "result.json")
        try:
            done = subprocess.run(
                [*node_command(), str(Path(__file__).with_name("compile.js"))],
                input=json.dumps({**job, "output": output}, default=str),
                env={key: os.environ[key] for key in _HARMLESS_VARIABLES if key in os.environ},
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=project.compile_timeout + _START_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise _too_slow(name, project, project.path) from None
        except OSError as error:
            raise UsageError(f"Node cannot be started: {error}. Install Node 20 or later.") from None
        if done.returncode or not output.is_file():
            out_of_memory = "out of memory" in done.stderr or "invalid size" in done.stderr
            cause = (
                "it ran out of memory. Look for an endless loop"
                if out_of_memory
                else redact(done.stderr)[:500]
            )
            raise UsageError(f"{project.path}: Node stopped while compiling this project: {cause}")
        return json.loads(output.read_bytes())


def _too_slow(name: str, project: ProjectConfig, file: Path) -> UsageError:
    return UsageError(
        f"{file}: compiling timed out at the time limit of {project.compile_timeout:g} s. Look for an "
        f"endless loop, or raise compile_timeout under [projects.{name}] in pipelines.toml."
    )


def _real_path(folder: Path, shown: str) -> Path:
    return folder / (shown.removeprefix(_ROOT).lstrip("/") if shown.startswith(_ROOT) else shown)


def _describe(folder: Path, error: Mapping[str, str]) -> str:
    message = error["message"].replace(_ROOT, str(folder))
    blamed = _real_path(folder, error.get("file") or _ROOT)
    origin = _real_path(folder, error["failedFile"]) if error.get("failedFile") else blamed
    line = ""
    # A SQLX file's lines are not those of the JavaScript that it became.
    if (frame := _FRAME.search(error["stack"])) and frame[1].endswith(".js"):
        is_cause = not error.get("failedFile") or origin.suffix in (".js", ".sqlx")
        if is_cause and "not UTF-8" not in message:
            origin, line = folder / frame[1], f":{frame[2]}"
    if origin.suffix == ".sqlx" and (culprit := _CULPRIT.match(error["stack"])):
        text = re.escape(culprit[culprit.lastindex or 0].strip())
        message += line_with(origin, rf"(?<!\w){text}(?!\w)")
    return f"{origin}{line}: {message}" + ("" if origin == blamed else f" (used by {blamed})")
