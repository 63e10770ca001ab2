"""The order in which a model's windows are tried, which of them run side by side, and when to give up."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager

from pipelines.core.cancellation import in_thread, stop_if_cancelled
from pipelines.core.errors import PipelinesError, UnreachableError
from pipelines.core.window_plan import Survey
from pipelines.core.windows import Windowing
from pipelines.execution.publish_checks import Rejected

# After this many failures in a row, the cause is taken to be the model and not its windows.
_MOST_FAILURES = 20
_MOST_REPEATED_FAILURES = 3
# Windows share a connection for this long. Ending it drops their temporary tables, and frees a DuckDB file.
_CONNECTION_SECONDS = 1.0

# Given a window's number, and whether it is the first and the last. Returns whether it wrote anything.
BuildWindow = Callable[[int, bool, bool], bool]


class WindowOrder:
    """Goes from old to new. A window that failed before, and has not changed since, comes after the rest."""

    def __init__(
        self,
        windowing: Windowing,
        survey: Survey,
        numbers: Sequence[int],
        connection: Callable[[], AbstractContextManager[object]],
        *,
        is_backfill: bool,
    ) -> None:
        self._connection = connection
        self._windowing = windowing
        self._count = len(numbers)
        failed = {n: survey.records[n] for n in numbers if n in survey.records and survey.records[n].failed}
        same = {n: record.failed_at for n, record in failed.items() if record.failed == survey.inputs_hash(n)}
        self._fresh = deque(number for number in numbers if number not in same)
        self._repeated = deque(sorted(same, key=same.__getitem__))
        self._patience = _MOST_FAILURES if is_backfill else _MOST_REPEATED_FAILURES
        self._has_built = self._is_stopped = False
        self._in_a_row = 0
        self._taking = threading.Lock()
        self._overtaken: set[int] = set()  # those that were rejected before another was built
        self.problems: dict[int, PipelinesError] = {}

    def run(
        self, build: BuildWindow, at_once: int, threads: threading.Semaphore, again: Callable[[], list[int]]
    ) -> None:
        """`again` gives the windows that the builds since its last call have made out of date."""
        self._run_fresh(build, at_once, threads)
        if self._fresh:
            return
        # A check may pass now, as when a row has moved here from a later window.
        overtaken = deque(sorted(self._overtaken))
        for queue, patience in ((self._repeated, self._patience), (overtaken, _MOST_REPEATED_FAILURES)):
            self._in_a_row = 0
            self._work(build, queue, patience=patience)
        while queue := deque(number for number in again() if number not in self.problems):
            self._in_a_row = 0
            self._work(build, queue)

    def _run_fresh(self, build: BuildWindow, at_once: int, threads: threading.Semaphore) -> None:
        """The first and the last run alone, as hooks and changes of columns go with them."""
        fresh = self._fresh

        def help_out() -> None:
            try:
                self._work(build, fresh, leave=1)
            finally:
                threads.release()

        while fresh and not self._has_built and self._in_a_row < _MOST_FAILURES:
            self._work(build, fresh, leave=len(fresh) - 1)
        helpers = [
            in_thread(help_out)
            for _ in range(min(at_once, len(fresh) - 1) - 1)
            if threads.acquire(blocking=False)
        ]
        try:
            self._work(build, fresh, leave=1)
        finally:
            wait(helpers)
        for helper in helpers:
            helper.result()
        self._work(build, fresh)

    def _work(
        self, build: BuildWindow, queue: deque[int], *, leave: int = 0, patience: int = _MOST_FAILURES
    ) -> None:
        def take() -> int | None:
            with self._taking:
                goes_on = self._in_a_row < patience and not self._is_stopped and len(queue) > leave
                return queue.popleft() if goes_on else None

        while (number := take()) is not None:
            with self._connection():
                until = time.monotonic() + _CONNECTION_SECONDS
                self._try(build, number, is_last=not queue)
                while not self._in_a_row and time.monotonic() < until and (number := take()) is not None:
                    self._try(build, number, is_last=not queue)

    def _try(self, build: BuildWindow, number: int, *, is_last: bool) -> None:
        try:
            stop_if_cancelled()
            is_written = build(number, not self._has_built, is_last)
        except BaseException as error:
            if isinstance(error, UnreachableError) or not isinstance(error, PipelinesError):
                self._is_stopped = True
                raise
            stop_if_cancelled()
            with self._taking:
                self.problems[number] = error
                self._in_a_row += 1
            return
        with self._taking:
            self.problems.pop(number, None)
            if is_written:
                self._has_built, self._in_a_row = True, 0
                self._overtaken.update(n for n, why in self.problems.items() if isinstance(why, Rejected))

    def raise_if_failed(self) -> None:
        if not self.problems:
            return
        windowing, first = self._windowing, min(self.problems)
        untried = len(self._fresh) + len(self._repeated)
        text = f"{windowing.describe(self.problems)} of {self._count:,} failed"
        text += f", and {untried:,} more were not tried." if untried else "."
        text += f"\n{windowing.label(first)}: {self.problems[first]}"
        if all(isinstance(problem, Rejected) for problem in self.problems.values()):
            raise Rejected((), text)
        raise PipelinesError(text)
