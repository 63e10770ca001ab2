"""Runs `sync` in a forked child for each line of input, so that a run costs no imports and no parsing.

A line is "sync", or "kill" or "cancel" with the seconds after which to do that. Two times after those make
the run a backfill. The reply is the child's exit status: 0 for success, 1 for a failed step, 3 for a
cancelled run, and negative for a kill.
"""

import os
import select
import signal
import sys
import threading
import traceback

import pipelines.tools.transfer.builder  # noqa: F401
from pipelines.core.builder import RunContext
from pipelines.core.errors import Cancelled
from pipelines.core.requests import backfill_request, sync_request
from pipelines.core.windows import Span
from pipelines.execution.builders import StepGroup
from pipelines.execution.executor import Execution
from pipelines.workspace import LiveWorkspace, Workspace


def sync(workspace, cancel_after, span):
    workspace._engines.clear()  # file locks do not survive a fork
    execution = Execution(workspace, backfill_request(workspace.graph, sync_request(workspace.graph), span))
    if cancel_after is not None:
        threading.Timer(cancel_after, execution.cancel).start()
    try:
        report = execution.run()
    except Cancelled:
        return 3
    if not report.ok:
        (workspace.config.root / "problems.txt").write_text(repr((report.failed, report.held)))
    return int(not report.ok)


def main():
    live, warm = LiveWorkspace(Workspace.load(env="prod")), None
    for line in sys.stdin:
        verb, seconds, *times = line.split()
        if (workspace := live.current()) is not warm:
            warm, run = workspace, RunContext(workspace, workspace.names(create=False), "warm-up", print)
            for group in set(map(StepGroup.of, workspace.graph.needs)):
                group.builder(run)
        ended, alive = os.pipe()
        if not (child := os.fork()):
            try:
                span = Span.parse(*times) if times else None
                os._exit(sync(workspace, float(seconds) if verb == "cancel" else None, span))
            except BaseException:
                traceback.print_exc()
                os._exit(2)
        os.close(alive)
        if verb == "kill" and not select.select([ended], [], [], float(seconds))[0]:
            os.kill(child, signal.SIGKILL)
        os.close(ended)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
