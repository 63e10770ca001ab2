"""A run's progress and outcome, in words."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from textwrap import indent

from tabulate import tabulate

from pipelines.core.builder import Built
from pipelines.core.graph import Node, Step
from pipelines.core.report import CheckResult, Listener, Report

_STILL_RUNNING_SECONDS = 10


def problems(report: Report) -> Iterator[str]:
    for step, problem in report.failed.items():
        yield f"{step} failed: {problem}"
    for step, ran in report.checks.items():
        if ran.is_error:
            yield f"{step} failed: {check_outcome(ran)}"
    if report.held:
        causes = ", ".join(dict.fromkeys(report.held.values()))
        yield f"{len(report.held)} more did not run, because of {causes}."


def check_outcome(ran: CheckResult) -> str:
    count = ran.verdict.failing_rows
    rows = f"{count:,} failing row{'s' * (count != 1)}" if count else ""
    message = ran.verdict.message or rows
    return message if ran.check.file in message else f"{ran.check.file}: {message}"


class Progress(Listener):
    """Prints a line for each step, and passes everything on."""

    def __init__(self, show: Callable[[str], None], onward: Listener) -> None:
        self._show = show
        self._onward = onward
        self._total = 0
        self._done = 0
        self._running: dict[str, float] = {}
        self._lock = threading.Lock()

    @contextmanager
    def reminding(self) -> Iterator[None]:
        """Says now and then which steps are still running."""
        finished = threading.Event()

        def remind() -> None:
            while not finished.wait(_STILL_RUNNING_SECONDS):
                for step, since in list(self._running.items()):
                    if (seconds := time.monotonic() - since) > _STILL_RUNNING_SECONDS:
                        self._show(f"  still running after {seconds:.0f} s: {step}")

        threading.Thread(target=remind, daemon=True).start()
        try:
            yield
        finally:
            finished.set()

    def relay_to(self, onward: Listener) -> None:
        """For the next op of the same run."""
        self._onward = onward

    def _finish(self, step: str, word: str, note: str) -> None:
        with self._lock:
            self._running.pop(step, None)
            self._done += 1
            total = max(self._total, self._done)
            self._show(f"[{self._done:>{len(str(total))}}/{total}] {word:<6} {step}{note}")

    def log(self, line: str) -> None:
        self._show(indent(line, "  "))
        self._onward.log(line)

    def planned(self, steps: Collection[Step]) -> None:
        self._total = max(self._total, self._done + len(steps))
        self._onward.planned(steps)

    def started(self, step: Step) -> None:
        self._running[step.id] = time.monotonic()
        self._onward.started(step)

    def built(self, node: Node, built: Built) -> None:
        rows = built.metadata.get("row_count")
        self._finish(
            node.key, "built", f" ({'' if rows is None else f'{rows:,} rows, '}{built.seconds:.2f} s)"
        )
        self._onward.built(node, built)

    def checked(self, ran: CheckResult) -> None:
        if ran.verdict.passed:
            self._finish(ran.check.id, "passed", "")
        else:
            sample = tabulate(ran.verdict.sample, headers="keys", missingval="NULL", disable_numparse=True)
            details = indent(f"{check_outcome(ran)}\n{sample}".rstrip(), "    ")
            self._finish(ran.check.id, "FAILED" if ran.is_error else "warned", f"\n{details}")
        self._onward.checked(ran)

    def failed(self, step: str, problem: str) -> None:
        self._finish(step, "FAILED", f"\n{indent(problem, '    ')}")
        self._onward.failed(step, problem)
