"""What the executor asks of the builders: dbt, SQLX and transfers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from pipelines.core.engine import Row
from pipelines.core.graph import Check, Node, Relation, Step
from pipelines.core.hints import Ranges
from pipelines.core.implicit import Input, InputList, InputLog
from pipelines.core.naming import Names
from pipelines.core.secrets import redact_within
from pipelines.core.windows import Batch, Span
from pipelines.core.workspace import WorkspaceView

SAMPLE_ROWS = 10


@dataclass(frozen=True)
class RunContext:
    """What a builder knows of the run that it is part of."""

    workspace: WorkspaceView
    names: Names
    run_id: str
    log: Callable[[str], None]  # a line for the run's log and the terminal; safe from any thread
    selected: frozenset[str] = frozenset()  # keys that the user or sensor asked for
    full_refresh: bool = False
    writable: bool = True  # False where checks may read but nothing may be recorded
    span: Span | None = None  # a backfill's range

    def refreshes(self, node: Node) -> bool:
        return self.full_refresh and node.key in self.selected


@dataclass(frozen=True)
class Built:
    """The result of building an asset."""

    changed: bool = True  # False if the data is exactly as it was, so nothing downstream need run
    from_scratch: bool = True  # False if rows that earlier builds wrote were kept
    detail: Mapping[str, Any] = field(default_factory=dict)  # small JSON, given to the next attempt
    metadata: Mapping[str, int | float | str | Path] = field(default_factory=dict)  # shown in the UI
    invalidated: frozenset[str] = frozenset()  # keys of dependent views to build again in this run
    skipped: bool = False  # it was already as its code says, so it is recorded but not reported as built
    hooks_follow: bool = False  # `Builder.finish` must pass before the build counts as complete
    signal: str = ""  # a transfer's table's signal as it left it, by which others' writes are noticed
    source_signal: str = ""  # its source's signal, as of the rows that it read
    estimated: bool = False  # a transfer copied the rows that were known to have changed, and sought no more
    # The executor fills these in.
    windows: Sequence[int] = ()  # the numbers of those that it wrote
    table: str = ""  # its physical name
    version: str = ""
    seconds: float = 0
    columns: Mapping[str, str] = field(default_factory=dict)


class SourceChecks(Protocol):
    """The error-level checks that the rows of a transfer's source must have passed."""

    def __bool__(self) -> bool:
        """Whether there are any."""

    def look(self) -> str:
        """Reads the signals of the checked tables, in this thread's transaction, and returns the source's."""

    def are_due(self) -> bool:
        """Whether the last look found anything that has changed since the checks passed."""

    def opened(self) -> AbstractContextManager[Callable[[Relation | None], None]]:
        """Gives a function that runs the checks on a copy of the source, or on the source, and may raise."""


class ChangedRows(NamedTuple):
    """The rows that one build of an incremental wrote, for a transfer that has its version before."""

    where: str  # a condition that selects them in the transfer's source, which may be a view of the table
    table: Relation
    in_table: str  # the same for the table
    totals: Sequence[int] | None  # their sums as the table's checks saw them, if it has checks
    may_leave_view: bool = False  # an update may have taken one of them out of the source


@dataclass(frozen=True)
class Attempt:
    """One try at building one asset. The executor holds its claim throughout."""

    full_refresh: bool
    exists: bool
    code_changed: bool
    detail: Mapping[str, Any]  # from the last recorded build; empty if there was none
    job_key: str  # the same for a retry after a crash, and new for new work
    # Records the build now, so that it commits with the transaction this thread has open.
    # A builder that has no transaction just returns, and the executor records it then.
    commit: Callable[[Built], None] = lambda built: None
    # Call this just before readers would see the new version. Give it the table that holds that version,
    # or None if this thread's transaction has it under the asset's own name. It raises if a check fails
    # or the claim is lost, and the builder must then leave the old version in place.
    check: Callable[[Relation | None], None] = lambda staged: None
    # Where there is no transaction, call this or `check` after the pre-hooks and just before the write. From
    # then on, a change to the table tells the next run that an append has landed.
    before_append: Callable[[], None] = lambda: None
    # So that the record says which version of a source was read, call one of these just before each
    # statement: the first with its tokens, or the second if it is known to read the asset's inputs.
    before_statement: Callable[[Sequence[Any]], None] = lambda tokens: None
    before_reading: Callable[[], None] = lambda: None
    has_checks: bool = False  # if not, staging a write only to check it is wasted work
    inputs: InputLog = field(default_factory=InputList)  # takes what the build reads besides its dependencies
    # An incremental calls this with its staging table, as SQL, unless `before_statement` shows it.
    before_merging: Callable[[str], None] = lambda staging: None
    batch: Batch | None = None  # the windows to write, if the asset has windows
    # The rest are for a transfer.
    source_checks: SourceChecks | None = None
    is_large: bool = False  # its engine counts the source or the destination as large, however few its rows
    is_quick: bool = False  # it need not scan a large destination for others' writes
    changed_rows: ChangedRows | None = None
    changed_ranges: Ranges | None = None  # this run changed no other rows of the version that was last copied
    may_follow_cursor: bool = False  # it is enough to copy a large source's rows above the cursor


@dataclass(frozen=True)
class Verdict:
    """Whether a check passed, and if not, on which rows."""

    passed: bool
    failing_rows: int | None = None
    sample: Sequence[Row] = ()  # at most SAMPLE_ROWS
    message: str = ""
    warning: bool = False  # it failed, but below the check's error threshold
    sql: str = ""  # the query that was run, if the check's own `sql` does not say it all
    errored: bool = False  # it could not run, which is an error whatever its severity
    inputs: Sequence[Input] = ()  # the implicit inputs that it read
    metadata: Mapping[str, int | float | str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for shown in ("sample", "message"):
            object.__setattr__(self, shown, redact_within(getattr(self, shown)))


class Builder(ABC):
    """Builds one project's assets during one run. Failures are raised as PipelinesError.

    The executor decides what runs and in which order, calls from as many threads as the engine has,
    names the asset and its file in errors, and adds timing, row counts and columns to the metadata.
    """

    has_closing_hooks = False  # the end of `session` runs the project's own code, which may fail

    def __init__(self, run: RunContext, project: str | None) -> None:
        self.run = run
        self.project = project

    def session(self, nodes: Sequence[Node], checks: Sequence[Check]) -> AbstractContextManager[object]:
        """Surrounds a series of calls, which concern no more than `nodes` and `checks`."""
        return nullcontext()

    @abstractmethod
    def build(self, node: Node, attempt: Attempt) -> Built: ...

    def finish(self, node: Node, detail: Mapping[str, Any], *, with_hooks: bool) -> None:  # noqa: B027
        """Completes a build whose write has landed, perhaps in an earlier run, without writing again."""

    def complete_write(self, node: Node) -> bool:
        """Finishes a window's write that was cut off part way. Returns whether there was one."""
        return False

    def update_comments(self, node: Node) -> None:
        """Stores the descriptions of a node that has a `comments_hash`, and leaves its rows alone."""
        raise NotImplementedError

    def hooks_wrote(self, table: Relation, *, is_asset: bool) -> bool:
        """Whether a hook added or changed rows of a table in the session that has just ended."""
        return False

    def rewritten_inputs(self, step: Step) -> Collection[Input]:
        """The tables that a step read and its own hooks then wrote, where others' writes still count."""
        return ()

    def note_held_back(self, steps: Collection[Step]) -> None:  # noqa: B027
        """Told before a session ends, of the steps that a failure has kept from running."""

    def check(self, check: Check) -> Verdict:
        raise NotImplementedError

    def check_staged(self, check: Check, staged: Mapping[str, Relation]) -> Verdict:
        """Like `check`, but reads the assets with these keys from other tables."""
        raise NotImplementedError

    def keeping_failures(self, checks: Sequence[Check]) -> AbstractContextManager[object]:
        """Surrounds the rollback of a rejected build, to keep the failing rows that its checks stored."""
        return nullcontext()

    def one_connection(self) -> AbstractContextManager[object]:
        """Surrounds `build` and `finish`, for hooks that share a connection with the build."""
        return nullcontext()

    def is_atomic(self, node: Node) -> bool:
        """Whether the build commits with its record, or else leaves nothing."""
        settings = self.run.workspace.config.engines[node.engine]
        return settings.capabilities.transactions and not settings.is_attached(node.relation.database)

    def cancel(self) -> None:  # noqa: B027
        """Stops work that the engine's own `cancel` does not reach. Called from another thread."""

    def windows_at_once(self, node: Node) -> int:
        """How many calls of `build` may be under way for a model's windows, if they are independent."""
        return 1

    def estimate_bytes(self, node: Node, batch: Batch | None = None) -> int | None:
        """What building `node` would be billed for, where that is known. Writes nothing."""
        return None
