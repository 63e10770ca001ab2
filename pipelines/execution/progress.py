"""A run's progress and outcome, in words."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from textwrap import indent

from tabulate import tabulate
from tqdm import tqdm

from pipelines.core.builder import Built
from pipelines.core.graph import Node, Step
from pipelines.core.report import CheckResult, Listener, Report
from pipelines.core.window_plan import WindowState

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

    def __init__(self, show: Callable[[str], None], onward: Listener, *, in_terminal: bool = False) -> None:
        """`in_terminal`, a bar is drawn over itself. Otherwise it gets a line for each tenth."""
        self._show = show
        self._in_terminal = in_terminal
        self._windows: dict[str, list[int]] = {}  # how many are done, and of how many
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
                    has_bar = self._in_terminal and step in self._windows
                    if (seconds := time.monotonic() - since) > _STILL_RUNNING_SECONDS and not has_bar:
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
        self._advance(node, len(built.windows))
        counts = {"window": built.metadata.get("windows"), "row": built.metadata.get("row_count")}
        sizes = [
            f"{n:,} {name}{'s' * (n != 1 or name == 'row')}" for name, n in counts.items() if n is not None
        ]
        self._finish(node.key, "built", f" ({', '.join([*sizes, f'{built.seconds:.2f} s'])})")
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

    def windows_planned(self, node: Node, count: int) -> None:
        if count > 1:
            self._windows[node.key] = [0, count]
            self._advance(node, 0)

    def windows_built(self, node: Node, built: Built) -> None:
        self._advance(node, len(built.windows))
        self._onward.windows_built(node, built)

    def window_failed(self, node: Node, number: int) -> None:
        self._advance(node, 1)
        self._onward.window_failed(node, number)

    def windows_surveyed(
        self, node: Node, before: WindowState, after: WindowState, built: Collection[int]
    ) -> None:
        self._windows.pop(node.key, None)
        self._running.pop(node.key, None)
        self._onward.windows_surveyed(node, before, after, built)

    def _advance(self, node: Node, windows: int) -> None:
        with self._lock:
            if not (counts := self._windows.get(node.key)):
                return
            counts[0] = min(counts[0] + windows, counts[1])  # a window may be built twice
            (done, total), seconds = counts, time.monotonic() - self._running.get(node.key, 0)
            form = "  |{bar:20}| {n}/{total} windows of {desc}, {remaining} left"
            bar = tqdm.format_meter(done, total, seconds, prefix=node.key, ascii=" #", bar_format=form)
            if self._in_terminal:
                self._show(f"{bar}\r")
            elif done == total or (seconds > 1 and done * 10 // total > (done - windows) * 10 // total):
                self._show(bar)
