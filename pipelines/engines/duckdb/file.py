"""Shares a DuckDB file, which only one process at a time may open for writing.

Given a plain path, DuckDB reads the file's header before it locks the file. If another process checkpoints
in between, DuckDB goes on with the old header, and that process's commits are lost. With the prefix
`duckdb:` it locks first, so this module uses that. `_checkpoint` protects us from programs that do not.

DuckDB shares an open database only among callers that give the same address. So that users' own code can
still open the file by its path, as in a Python model, this module wraps `duckdb.connect`.
"""

import functools
import logging
import os
import random
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
from filelock import FileLock, Timeout

from pipelines.core.cancellation import is_cancelled
from pipelines.core.errors import Cancelled, UnreachableError
from pipelines.engines.duckdb.claims import FileClaims
from pipelines.engines.duckdb.lasting_lock import lasting_lock
from pipelines.engines.duckdb.spare import SpareInstance

_HEADER_BYTES = 3 * 4096
_RETRY_SECONDS = 0.002
_SILENT_WAIT_SECONDS = 5
_MARKER = "pipelines_checkpoint_"
_MARKER_LOG_BYTES = 256  # a log with only a marker in it is smaller than this
_CANCELLED_WAIT_SECONDS = 0.5  # a cancelled run may still have records to write
# Outside programs cannot say that they are waiting, so a long hold leaves gaps for their retries.
_HOLD_SECONDS = 1.0
_GAP_SECONDS = 0.06
# Opening costs more with each table and each commit in the log, so a hold lasts at least this many openings.
_HOLD_PER_OPENING = 12
_LONG_WAIT_SECONDS = 0.1
_duckdb_connect = duckdb.connect


class FileVersion(NamedTuple):
    """Counts the events after which what was read from the file may be out of date."""

    openings: int
    outside_writes: int


class SharedFile:
    """Open while a thread of this process uses it, and closed at once afterwards.

    A process that is waiting for the file holds a turnstile lock. Whoever has just closed the file
    must pass that turnstile to open it again, so a busy process cannot starve the others.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log_path = path.with_name(f"{path.name}.wal")
        self.locks_dir = path.with_name(f"{path.name}.locks")
        self.address = f"duckdb:{path}"  # while the file is open, `duckdb.connect(address)` joins it
        self.openings = 0
        self.keeps_spare = False  # whether an instance is kept for the next opening
        self._spare = SpareInstance(self.address)
        # DuckDB gives a kept instance, without its file, to whoever names its address, so ours is unusual.
        self._spare_address = f"duckdb:{path.parent}/./{path.name}"
        self._is_unaltered = False  # nothing in this opening could have changed the instance's settings
        self._last_user: object = None
        self.outside_writes = 0  # goes up when another process has written, or the user changes
        self._turnstile = FileLock(self.locks_dir / "turnstile", thread_local=False)
        self._mutex = threading.RLock()
        self._database: duckdb.DuckDBPyConnection | None = None
        self._descriptor: int | None = None
        self._lock = ExitStack()
        self._set_up: set[object] = set()  # the names given to `set_up` since the file was opened
        self._opened_at = self._closed_at = 0.0
        self._hold_seconds = _HOLD_SECONDS
        self._last_seen = b"", 0  # the header and the write-ahead log's size, when last opened or closed
        self._needs_checkpoint = False
        # How many `use`, `hold` and `one_checkpoint` blocks are open.
        self._users = self._holders = self._deferrals = 0

    @contextmanager
    def use(
        self, timeout: float, user: object = None, *, may_alter: bool = True
    ) -> Iterator[duckdb.DuckDBPyConnection]:
        """`user` tells apart the engines and resources of this process.

        `may_alter` says that it may set, load or attach something, which the next opening must not find.
        """
        with self._mutex:
            if self._database and not self._users and time.monotonic() - self._opened_at > self._hold_seconds:
                self._close()
                time.sleep(_GAP_SECONDS)
            database = self._database = self._database or self._open(timeout)
            self._users += 1
            self._is_unaltered &= not may_alter
            self._note_user(user)
        try:
            yield database
        finally:
            with self._mutex:
                self._users -= 1
                self._note_user(user)
                self._close_if_unused()

    def set_up(self, name: object, setup: Callable[[], AbstractContextManager[object]]) -> None:
        """Within `use`, enters `setup` once for each opening of the file, and leaves it as that closes."""
        with self._mutex:
            if name not in self._set_up:
                self._lock.enter_context(setup())
                self._lock.callback(self._set_up.remove, name)
                self._set_up.add(name)

    def _note_user(self, user: object) -> None:
        self.outside_writes += user is not self._last_user
        self._last_user = user

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Keeps the file open between uses, for about a second at a time."""
        with self._mutex:
            self._holders += 1
        try:
            yield
        finally:
            with self._mutex:
                self._holders -= 1
                self._close_if_unused()

    @contextmanager
    def one_checkpoint(self, timeout: float) -> Iterator[None]:
        """Leaves commits in the write-ahead log, where they are safe and visible, until the block ends."""
        with self._mutex:
            self._deferrals += 1
        try:
            yield
        finally:
            with self._mutex:
                self._deferrals -= 1
            if self._needs_checkpoint and not self._deferrals:
                if self.keeps_spare:  # in a lasting process, waiting readers get to the new data first
                    time.sleep(max(0, self._closed_at + _GAP_SECONDS - time.monotonic()))
                with suppress(UnreachableError), self.use(timeout, may_alter=False):
                    pass

    def close_if_idle(self) -> None:
        """Closes the file even during a `hold`. The next use opens it again."""
        with self._mutex:
            if not self._users:
                self._close()

    def _close_if_unused(self) -> None:
        if not self._users and not self._holders:
            self._close()

    def _close(self) -> None:
        database, self._database = self._database, None
        if database is None:
            return
        # Even an instance that is not kept is detached first, as ending it would keep the file locked.
        detaches = self.keeps_spare and not self._set_up and self.address == self._spare_address
        with self._lock, ExitStack() as closing:
            closing.callback(self._spare.keep if detaches else duckdb.DuckDBPyConnection.close, database)
            header, log_size = self._header(), self._log_size()
            self._needs_checkpoint |= (header, log_size) != self._last_seen
            # A new header means that DuckDB has checkpointed by itself, which leaves no marker.
            if header != self._last_seen[0] or (self._needs_checkpoint and not self._deferrals):
                self._needs_checkpoint = False
                _checkpoint(database)
            self._last_seen = self._header(), self._log_size()
        self._closed_at = time.monotonic()
        if self._is_unaltered:
            self._spare.bind_catalog()
        else:
            self._spare.drop()

    def _open(self, timeout: float) -> duckdb.DuckDBPyConnection:
        deadline, warn_at = time.monotonic() + timeout, time.monotonic() + _SILENT_WAIT_SECONDS
        cancel_at = time.monotonic() + _CANCELLED_WAIT_SECONDS
        gap_at = time.monotonic() + _LONG_WAIT_SECONDS

        def gives_up() -> bool:
            return is_cancelled() and time.monotonic() > cancel_at

        try:
            if not (ignored := self.locks_dir / ".gitignore").exists():
                self.locks_dir.mkdir(parents=True, exist_ok=True)
                ignored.write_text("*\n")
            if not self._opened_at:  # on first use, remove the claim files that killed runs left
                with FileClaims(self.locks_dir).held():
                    pass
            with self._turnstile.acquire(
                timeout=timeout, poll_interval=_RETRY_SECONDS, cancel_check=gives_up
            ):
                while time.monotonic() < deadline and not gives_up():
                    # Outside readers have waited for another process's commits too, and retry more slowly.
                    if time.monotonic() > gap_at and self._log_size() > _MARKER_LOG_BYTES and self._is_free():
                        time.sleep(_GAP_SECONDS)
                        gap_at = deadline
                    began = time.thread_time()
                    if database := self._try_to_open():
                        self._hold_seconds = max(
                            _HOLD_SECONDS, _HOLD_PER_OPENING * (time.thread_time() - began)
                        )
                        self._opened_at = time.monotonic()
                        return database
                    if time.monotonic() > warn_at:
                        logging.getLogger(__name__).warning(
                            "Waiting for %s: another program has it open.", self.path
                        )
                        warn_at = deadline
                    time.sleep(_RETRY_SECONDS * (1 + random.random()))
        except Timeout:
            pass
        except (duckdb.Error, OSError) as error:
            raise UnreachableError(f"Cannot open {self.path}: {error}") from None
        if is_cancelled():
            raise Cancelled
        raise UnreachableError(
            f"{self.path} stayed busy for {timeout:g} s. Close the program that has it open, "
            "or raise the engine's lock_timeout."
        )

    def _try_to_open(self) -> duckdb.DuckDBPyConnection | None:
        if not self._is_free():
            return None
        try:
            database = self._spare.take() or self._connect()
        except duckdb.Error as error:
            if "Could not set lock" in str(error) or not self._is_free():
                return None
            if "replaying WAL" in str(error) and self._log_is_a_marker():  # someone has replaced the file
                self.log_path.unlink()
                return None
            raise
        if (descriptor := self._file_descriptor()) is not None:
            self._lock.enter_context(lasting_lock(descriptor))
        # DuckDB may take a spawned process for an interactive one, and print a progress bar.
        database.execute("PRAGMA disable_checkpoint_on_shutdown; SET enable_progress_bar = false")
        self._is_unaltered = True
        found = self._header(), self._log_size()
        self.openings += 1
        self.outside_writes += found != self._last_seen
        self._last_seen = found
        return database

    def join(self, address: str, *options: Any, **named: Any) -> duckdb.DuckDBPyConnection:
        """Joins the database if this process has it open, and otherwise opens it without waiting."""
        with self._mutex if self.keeps_spare else nullcontext():
            self.drop_spare()
            self._is_unaltered = False
            self.outside_writes += not address.startswith("duckdb:")
            return self._connect(*options, **named)

    def drop_spare(self) -> None:
        self._spare.drop()

    def _connect(self, *options: Any, **named: Any) -> duckdb.DuckDBPyConnection:
        for address in [self._spare_address] * self.keeps_spare + [f"duckdb:{self.path}"]:
            with suppress(duckdb.ResourceInUseException):  # this process has it open at another address
                database = _duckdb_connect(address, *options, **named)
                break
        else:  # the caller's own code has it open, so it is already locked
            database = _duckdb_connect(address := str(self.path), *options, **named)
        self.address = address
        return database

    def _log_is_a_marker(self) -> bool:
        return 0 < self._log_size() < _MARKER_LOG_BYTES and _MARKER.encode() in self.log_path.read_bytes()

    def _is_free(self) -> bool:
        descriptor = self._file_descriptor()
        try:
            if descriptor is not None:
                os.lockf(descriptor, os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _header(self) -> bytes:
        descriptor = self._file_descriptor()
        return b"" if descriptor is None else os.pread(descriptor, _HEADER_BYTES, 0)

    def checksums(self, blocks: Iterable[int], block_size: int) -> bytes:
        """Within `use`, those that DuckDB has stored at the start of these blocks."""
        descriptor = self._file_descriptor()
        assert descriptor is not None
        return b"".join(os.pread(descriptor, 8, _HEADER_BYTES + block * block_size) for block in blocks)

    def _file_descriptor(self) -> int | None:
        """Stays open, since closing any descriptor of a file drops the process's lock on it."""
        if not self.path.exists():
            return None
        if self._descriptor is None or not os.path.samestat(os.fstat(self._descriptor), self.path.stat()):
            self._descriptor = os.open(self.path, os.O_RDWR)
            weakref.finalize(self, os.close, self._descriptor)
        return self._descriptor

    def disown(self) -> None:
        """In a forked child, lets go of the descriptor, which would keep a killed parent's lock alive."""
        if self._descriptor is not None:
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), self._descriptor, inheritable=False)

    def _log_size(self) -> int:
        try:
            return self.log_path.stat().st_size
        except FileNotFoundError:  # another process may remove it at any moment
            return 0


def _checkpoint(database: duckdb.DuckDBPyConnection) -> None:
    """Moves the log into the file, and leaves a marker in the log that only the new header can replay.

    A program that read the old header then fails to open the file, as it would if the file were busy.
    """
    marker = _MARKER + uuid.uuid4().hex[:12]
    with suppress(duckdb.Error):  # the log still has the commits
        database.execute(f"CREATE MACRO {marker}() AS 0")
        try:
            database.execute("CHECKPOINT")
        finally:
            database.execute(f"DROP MACRO {marker}")


# A file's lock belongs to the process, and closing any descriptor of the file releases it. So all engines
# and resources in a process must use one SharedFile for each path.
_files: weakref.WeakValueDictionary[Path, SharedFile] = weakref.WeakValueDictionary()
_files_lock = threading.Lock()


def _disown_files() -> None:
    while _files:
        _files.popitem()[1].disown()


def _drop_spares() -> None:
    """A forked child would be given the instance, without its file or its threads."""
    for file in list(_files.values()):
        file.drop_spare()


os.register_at_fork(before=_drop_spares, after_in_child=_disown_files)


@functools.wraps(_duckdb_connect)
def _connect_or_join(database: Any = ":memory:", *options: Any, **named: Any) -> duckdb.DuckDBPyConnection:
    if isinstance(database, str | os.PathLike):
        address = os.fsdecode(database)
        if file := _files.get(Path(os.path.realpath(os.path.expanduser(address.removeprefix("duckdb:"))))):
            return file.join(address, *options, **named)
    return _duckdb_connect(database, *options, **named)


def shared_file(path: Path) -> SharedFile:
    """This process's one SharedFile for `path`."""
    with _files_lock:
        duckdb.connect = _connect_or_join
        return _files.setdefault(path.resolve(), SharedFile(path.resolve()))
