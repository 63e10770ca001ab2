"""What each patch of dbt saves in a warm rebuild. One that saves under 5% is not worth keeping.

python -m benchmarks.dbt_patches
"""

import gc
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean

from tabulate import tabulate

from benchmarks.events import insert
from benchmarks.sample_projects import write_dbt
from pipelines.core.requests import sync_request
from pipelines.execution.executor import execute
from pipelines.tools.dbt.internals.speedups import speedups
from pipelines.workspace import Workspace

ROUNDS = 20


def rebuild_seconds(workspace):
    """The CPU time of one run, with the file already open."""
    with workspace.engine("db").session() as database:
        insert(database, "events")
        started = time.process_time()
        report = execute(workspace, sync_request(workspace.graph))
        assert report.ok and report.built, report.failed
        return time.process_time() - started


def measure(root):
    """Mean seconds, by the patch that was left out. The cases take turns, so that noise falls on all."""
    workspace = Workspace.load(root)
    execute(workspace, sync_request(workspace.graph))
    rebuild_seconds(workspace)
    gc.collect()
    gc.freeze()  # as the worker does
    runner = workspace.project("bench").last_runner[1]
    patched = runner.invocation._globals
    times = defaultdict(list)
    for _ in range(ROUNDS):
        for name, targets in {None: {}, **speedups()}.items():
            left_out = {target: patched.pop(target) for target in targets}
            times[name].append(rebuild_seconds(workspace))
            patched.update(left_out)
        runner.passed_tests.clear()
        times["A test that passed is run again from its SQL"].append(rebuild_seconds(workspace))
    return {name: mean(sorted(each)[: ROUNDS * 3 // 4]) for name, each in times.items()}


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_dbt(Path(folder))
        seconds = measure(Path(folder))
    best = seconds.pop(None)
    rows = [
        (name, f"{each:.3f} s", f"{best:.3f} s", f"{1 - best / each:.0%}", "5%")
        for name, each in seconds.items()
    ]
    print(tabulate(rows, ["Patch", "Without", "With", "Saves", "Target"], "github"))


if __name__ == "__main__":
    main()
