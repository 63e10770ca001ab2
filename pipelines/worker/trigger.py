"""Acts on one stream far sooner than the sensor daemon can."""

import threading
import time
from collections.abc import Callable
from functools import partial

from pipelines.core.errors import PipelinesError
from pipelines.sensors.watch import Decision, StreamWatch
from pipelines.worker.lookout import Lookout, work_clock
from pipelines.workspace import Workspace

_PAUSED_SECONDS = 0.2
_AFTER_ERROR_SECONDS = 2


class StreamTrigger(threading.Thread):
    """Looks when the lookout wakes it, and runs at the stream's pace, or more slowly after errors."""

    def __init__(
        self,
        key: str,
        workspace: Callable[[], Workspace | None],
        lookout: Lookout,
        decide: Callable[[StreamWatch], Decision],
        act: Callable[[StreamWatch, Decision], bool | None],
        say: Callable[[str], None],
    ) -> None:
        """`workspace` gives None while nothing may run.

        `act` returns None if it starts no run. Otherwise it waits, and returns whether the end was recorded.
        """
        super().__init__(name=f"trigger {key}", daemon=True)
        self._key = key
        self._workspace = workspace
        self._lookout = lookout
        self._decide = decide
        self._act = act
        self._say = say
        self._stopped = threading.Event()
        self._woken = threading.Event()

    def stop(self) -> None:
        self._stopped.set()
        self._woken.set()

    def run(self) -> None:
        watch: StreamWatch | None = None
        pause, problem, failures = 0.0, None, 0
        while not self._stopped.wait(pause):
            workspace = self._workspace()
            if workspace is None or self._key not in workspace.config.streams:
                pause = _PAUSED_SECONDS
                continue
            if watch is None or watch.workspace is not workspace:
                watch = StreamWatch(workspace, self._key)
                for engine in watch.engines:
                    workspace.engine(engine).keep_warm(only_watches=True)
            self._lookout.add(watch, partial(self._is_current, workspace), self._woken)
            started = time.monotonic()
            try:
                recorded = self._act(watch, self._look(watch))
            except Exception as error:
                message = str(error) if isinstance(error, PipelinesError) else repr(error)
                if message != problem:
                    self._say(f"{self._key}: {message}")
                pause, problem = max(_AFTER_ERROR_SECONDS, watch.pause_after_look(0)), message
                continue
            problem = None
            if recorded is None:
                pause = self._wait_for_a_change(watch, time.monotonic() - started)
            else:
                # A run that dies before it can record its failure must not be repeated at full speed.
                failures = 0 if recorded else failures + 1
                pause = max(watch.min_interval - (time.monotonic() - started), min(2**failures - 1, 60))

    def _is_current(self, workspace: Workspace) -> bool:
        return self._workspace() is workspace

    def _look(self, watch: StreamWatch) -> Decision:
        with self._lookout.turns.take():
            self._woken.clear()
            clock = work_clock(watch.workspace, watch.engine)
            started = clock()
            decision = self._decide(watch)
        self._lookout.note_look(self._key, clock() - started, found_work=bool(decision.request))
        return decision

    def _wait_for_a_change(self, watch: StreamWatch, look_seconds: float) -> float:
        """Returns how long to pause as well."""
        if watch.seconds_quiet > 0 and self._lookout.follows(self._key):
            self._woken.wait(watch.seconds_quiet)
            return 0
        return watch.pause_after_look(look_seconds)
