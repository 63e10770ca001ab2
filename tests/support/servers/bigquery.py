"""The `local-bigquery` emulator, installed on first use and started once per test process.

    settings = bigquery.settings()  # an [engines.x] table for a new, empty project

After each test, `check_statements` gives Google's analyzer all that the emulator ran, except dbt's jobs.

`python -m tests.support.servers.bigquery` installs it ahead of time.
"""

import atexit
import functools
import json
import os
import re
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.support.servers import TOOLS, engines_toml, tool_environment, unavailable

PARAMETER = "@{}"
# The launcher patches the emulator's internals, and these two decide what SQL it understands.
REQUIREMENTS = ("local-bigquery==0.4.0", "duckdb==2.0.1", "sqlglot==30.41.0")

_statement_logs = []  # the running emulator's, open where the last check stopped
checked = {}  # for each distinct statement, whether it was analyzed or only parsed


def _python() -> Path:
    """A Python 3.13, which the emulator needs."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    conda = TOOLS / "python3.13"
    candidates = [
        shutil.which("python3.13"),
        *pyenv.glob("versions/3.13*/bin/python3.13"),
        conda / "bin/python",
    ]
    for candidate in map(Path, filter(None, candidates)):
        # pyenv puts a python3.13 on PATH that fails unless that version is the selected one.
        if candidate.exists() and subprocess.run([candidate, "-V"], capture_output=True).returncode == 0:
            return candidate
    if shutil.which("micromamba"):
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run(["micromamba", "create", "-qy", "-p", conda, *channel, "python=3.13"], check=True)
        return conda / "bin/python"
    return unavailable("The BigQuery emulator needs python3.13 or micromamba on PATH.")


def install() -> Path:
    """Returns the Python of the emulator's environment."""
    return tool_environment("local-bigquery", REQUIREMENTS, _python)


@functools.cache
def endpoint() -> str:
    """The emulator's address. It keeps its data in memory, and ends with this process."""
    python = install()
    folder = tempfile.mkdtemp(prefix="local-bigquery-")
    log = Path(folder, "log")
    _statement_logs.append(Path(folder, "statements").open("w+"))  # noqa: SIM115
    with log.open("w") as errors:
        process = subprocess.Popen(
            [python, "-Es", Path(__file__).with_name("bigquery_emulator") / "launcher.py", folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )

    @atexit.register
    def stop():
        process.kill()
        process.communicate()
        shutil.rmtree(folder, ignore_errors=True)

    port = process.stdout.readline().strip()
    assert port, f"The BigQuery emulator did not start:\n{log.read_text()}"
    return f"http://127.0.0.1:{port}"


def check_statements() -> None:
    """Fails if the analyzer refuses a statement that the emulator has run since the last call."""
    refusals = []
    for line in (line for log in _statement_logs for line in log.readlines()):
        from tests.support.servers import bigquery_analyzer

        shape = re.sub(r"[0-9a-f]{8,}|\b\d+\b", "0", line)  # tests differ in their projects and values
        if shape not in checked:
            statement = json.loads(line)
            try:
                checked[shape] = bigquery_analyzer.check(**statement)
            except bigquery_analyzer.Refused as error:
                refusals.append(f"{error}\n{statement['sql'][:3000]}")
    assert not refusals, "Google's analyzer refuses what the emulator ran:\n\n" + "\n\n".join(refusals)


def settings(**changes) -> dict:
    """An engine's table, for a project that no other test uses."""
    project = f"test-{uuid.uuid4().hex[:10]}"
    return {"type": "bigquery", "project": project, "api_endpoint": endpoint(), **changes}


def toml(name: str, **changes) -> str:
    """The same as text for pipelines.toml."""
    return engines_toml(**{name: settings(**changes)})


@contextmanager
def fresh(folder):
    yield settings()


if __name__ == "__main__":
    from tests.support.servers import bigquery_analyzer

    install()
    bigquery_analyzer.check("SELECT 1", {})
