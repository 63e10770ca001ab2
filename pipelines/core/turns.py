"""Lets several users of a library with global state, such as dbt projects, be open in one process.

One user's state is installed at a time. Its threads take a turn to run the library's code, and step aside
while they wait for an engine. The state is swapped only when another user then takes a turn.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from pipelines.core.footprint import Footprint

State = Callable[[], AbstractContextManager[object]]  # installs one user's state, and then restores the old


class _Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open: list[tuple[int, Footprint]] = []  # with the thread that opened each
        self._waiting: deque[int] = deque()
        self._running: dict[int, State] = {}  # the threads that have the turn
        self._installed: State | None = None
        self._restore = ExitStack()

    @contextmanager
    def opened(self, state: State, footprint: Footprint) -> Iterator[None]:
        """Waits for other threads' blocks that conflict with `footprint` to end, and then takes a turn.

        When no such block is left, the library is as it was found.
        """
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(
                lambda: not any(by != thread and footprint.conflicts_with(other) for by, other in self._open)
            )
            self._open.append((thread, footprint))
        try:
            with self.turn(state):
                yield
        finally:
            with self._changed:
                self._open.remove((thread, footprint))
                if not self._open:
                    self._install(None)
                self._changed.notify_all()

    @contextmanager
    def turn(self, state: State | None) -> Iterator[None]:
        """Has `state` installed for the length of the block. Some thread must have `opened` it."""
        before = self._running.get(threading.get_ident())
        try:
            self._switch(state)
            yield
        finally:
            self._switch(before)

    def has_turn(self) -> bool:
        """Whether the installed state stays as it is until this thread steps aside."""
        return threading.get_ident() in self._running

    def _switch(self, state: State | None) -> None:
        thread = threading.get_ident()
        if self._running.get(thread) is state:
            return
        with self._changed:
            self._running.pop(thread, None)
            self._changed.notify_all()
            if state is None:
                if not (self._open or self._running):  # this thread has outlived its `opened` block
                    self._install(None)
                return
            self._waiting.append(thread)  # first come, first served, so that no user starves
            try:
                self._changed.wait_for(
                    lambda: self._waiting[0] == thread and (self._installed is state or not self._running)
                )
                self._install(state)
                self._running[thread] = state
            finally:
                self._waiting.remove(thread)
                self._changed.notify_all()

    def _install(self, state: State | None) -> None:
        if state is not self._installed:
            self._installed = None
            self._restore.close()
            if state:
                self._restore.enter_context(state())
            self._installed = state


_turns = _Turns()
opened, turn, has_turn = _turns.opened, _turns.turn, _turns.has_turn


def stepping_aside() -> AbstractContextManager[None]:
    """Gives up this thread's turn, if it has one. The block must not run the library's code.

    Surround a statement with it, as the statement may wait for a lock whose holder is waiting for a turn.
    """
    return turn(None)
