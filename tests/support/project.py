"""A user's folder, driven in this process (quick) or through the real command (about a second a call)."""

import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

from pipelines.core.requests import build_request, check_request, sync_request
from pipelines.execution.executor import execute
from pipelines.workspace import Workspace
from tests.support.forked import run_forked

# Python reads these as it starts, so a forked process would not obey a test's own values.
_READ_AT_START = {
    name: os.environ.get(name)
    for name in ("PYTHONPATH", "PYTHONHASHSEED", "PYTHONIOENCODING", "PYTHONUTF8", "LANG", "LC_ALL")
}


class Project:
    def __init__(self, root: Path):
        self.root = root
        self.env = None
        self.cold = False  # whether each command gets a new interpreter, as forked.py explains
        self._workspace = None
        root.mkdir(parents=True, exist_ok=True)

    def write(self, files: dict):
        for name, text in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(dedent(text), encoding="utf-8")
        return self

    @property
    def workspace(self) -> Workspace:
        if self._workspace and self._workspace.config.env == self.env:
            self._workspace = self._workspace.refreshed()
        else:
            self.close()
            self._workspace = Workspace.load(self.root, self.env)
        return self._workspace

    def close(self):
        if self._workspace:
            self._workspace.close()

    def sql(self, engine, query):
        return self.workspace.engine(engine).query(query)

    def build(self, *keys, full_refresh=False):
        """Builds `keys`, or all, with their checks. Returns the executor's Report."""
        workspace = self.workspace
        return execute(workspace, build_request(workspace.graph, keys or None, full_refresh=full_refresh))

    def sync(self):
        workspace = self.workspace
        return execute(workspace, sync_request(workspace.graph))

    def check(self, *keys):
        workspace = self.workspace
        return execute(workspace, check_request(workspace.graph, keys or None))

    def cli(self, *arguments, status=0, **variables):
        """Runs the command in a real process, and expects this exit status and no traceback."""
        variables = {**os.environ, **variables}
        if self.cold or any(variables.get(name) != value for name, value in _READ_AT_START.items()):
            command = [sys.executable, "-m", "pipelines", *arguments]
            done = subprocess.run(
                command, cwd=self.root, env=variables, capture_output=True, text=True, timeout=600
            )
        else:
            done = run_forked(self.root, *arguments, **variables)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stdout + done.stderr, done.stdout + done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)
