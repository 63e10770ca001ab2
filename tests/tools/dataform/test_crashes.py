"""An append with no filter shows any build that happens twice."""

import itertools
import os
import signal
import subprocess
import sys

import pytest

from pipelines.state.recorder import Recorder
from tests.tools.dataform.team import on

APPEND = 'config { type: "incremental" } SELECT id FROM ${ref("events")}'

# One process loads the code, and forks a run for each line that it reads. A run dies after that many writes.
DYING_RUNS = """
import os, signal, sys
from pipelines.engines.duckdb.engine import DuckDBEngine
from pipelines.execution.executor import execute
from pipelines.core.requests import sync_request
from pipelines.workspace import Workspace
import pipelines.tools.dataform.translated

def counted(self, *arguments, run=DuckDBEngine.execute, **options):
    global left
    stats, left = run(self, *arguments, **options), left - 1
    if not left:
        os.kill(os.getpid(), signal.SIGKILL)
    return stats

DuckDBEngine.execute = counted
for line in sys.stdin:
    left = int(line)
    if not (child := os.fork()):
        workspace = Workspace.load()
        os._exit(not execute(workspace, sync_request(workspace.graph)).ok)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_after_any_statement_neither_loses_nor_doubles_rows(team):
    team.events((0, 1, 0)).define(t=APPEND).builds()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", DYING_RUNS], cwd=team.root, **pipes) as runs:
        for writes in itertools.count(1):
            team.events((writes, 1, 0))
            print(writes, file=runs.stdin, flush=True)
            status = int(runs.stdout.readline())
            assert team.sync().ok
            assert sorted(team.rows("t")) == [(id,) for id in range(writes + 1)]
            assert team.engine.tables("out") == {"t": "table"}
            if status != -signal.SIGKILL:
                break
    assert status == 0
    assert writes > 5


@on("bigquery")
def test_on_bigquery_the_next_run_joins_the_job_that_went_unrecorded(team, monkeypatch):
    team.events((1, 1, 0)).define(t=APPEND).builds()
    team.events((2, 1, 0))
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "flush", lambda *_: None)  # as if the process died after the job
        assert team.sync().built
    assert list(team.sync().built) == ["w/out/t"]
    assert team.rows("t") == [(1,), (2,)]
