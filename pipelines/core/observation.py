"""What the engines said about some steps, and from that, whether each is out of date."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from pipelines.core import windows
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Check, CheckKind, Graph, Node, Refresh, Step, adds_again
from pipelines.core.hints import Hint
from pipelines.core.implicit import (
    CLOCK,
    NO_NEW_ROWS,
    Input,
    InputKind,
    data_version,
    input_named,
    repeated_version,
)
from pipelines.core.records import Record

_NO_RECORD = Record()


class Cause(Enum):
    """Why a step should run. The value is what users read."""

    REQUESTED = "it was selected"
    MISSING = "it is missing"
    FAILED = "it failed last time"
    REJECTED = "its last build failed its checks, so readers have the version before"
    HOOKS = "a hook that follows its build has not passed"
    NEVER_BUILT = "it has no recorded build"
    NEVER_RUN = "it has not run"
    CODE_CHANGED = "its code changed"
    UNFINISHED = "its last build did not finish"
    ALTERED = "something else wrote to it"
    INPUT_CHANGED = "{} changed"
    CLOCK = "{} has moved on"
    COMMENTS = "its descriptions changed"
    COMMENTED = "a description was added or removed"
    INPUT_PLANNED = "{} will be rebuilt"
    UNVERIFIED = "an earlier release built it, and it has not been compared with its source since"
    ESTIMATED = "it last ran after a quick look at a large table, which may have missed a change"
    INVALIDATED = "a table that it reads was replaced"
    WINDOWS = "some of its windows have still to be built"
    NEW_WINDOW = "a new window has begun"
    UNADOPTED = "an earlier release built it, and its windows have not been recorded"


class Reason(NamedTuple):
    """A cause, with the assets that it concerns."""

    cause: Cause
    keys: tuple[str, ...] = ()

    def __str__(self) -> str:
        more = f" and {len(self.keys) - 1} more" if self.keys[1:] else ""
        return self.cause.value.format("".join(self.keys[:1]) + more)


@dataclass
class Observation:
    """The state of some steps and of all that precedes them. A run keeps it current as it goes."""

    graph: Graph
    records: dict[Step, Record] = field(default_factory=dict)
    is_quick: bool = False  # it is enough that a step has seen what a quick look shows
    unreachable: set[str] = field(default_factory=set)  # engines
    # The rest are by asset key.
    hints: dict[str, Hint] = field(default_factory=dict)  # of the tables that are large
    estimated: set[str] = field(default_factory=set)  # those whose signals stand on their hints alone
    signals: dict[str, str] = field(default_factory=dict)  # of the tables that are watched
    column_hashes: dict[str, str] = field(default_factory=dict)  # of the tables that some views read
    missing: set[str] = field(default_factory=set)
    unreadable: dict[str, str] = field(default_factory=dict)  # with the engine's error
    invalidated: set[str] = field(default_factory=set)  # views whose table this run has replaced
    unverified: set[str] = field(default_factory=set)  # transfers whose records lack a signal to compare
    before_upgrade: dict[Step, Record] = field(default_factory=dict)  # as stored, if in an older form
    deferred: frozenset[str] = frozenset()  # as in `Names`
    # By `Input.name`: the present value of each implicit input in a step's record,
    implicit: dict[Step, dict[str, str]] = field(default_factory=dict)
    # and for those that are assets which the step does not depend on, their keys.
    also_reads: dict[Step, dict[str, str]] = field(default_factory=dict)
    declared_only: bool = False  # ignore the dependencies that only SQL names, as release 0.1.0 did

    def record(self, step: Step) -> Record:
        return self.records.get(step, _NO_RECORD)

    def arrival(self, key: str) -> str | None:
        """A token that differs once new rows have reached a watched table, after a look of either kind."""
        return self.hints[key].token if key in self.hints and key in self.signals else self.signals.get(key)

    def version(self, key: str) -> str:
        """A token that differs whenever the data that `key` shows may differ."""
        parts, repeats = [], []
        for source in sorted(self.graph.through_views([key], declared_only=self.declared_only)):
            node = self.graph.nodes[source]
            record, signal = self.record(node), self.signals.get(source) if node.watched else None
            parts.append((source, data_version(record.version), record.building, signal))
            repeats += [record.version] * (record.version != parts[-1][1])
        return repeated_version(fingerprint(parts), fingerprint(repeats)) if repeats else fingerprint(parts)

    def inputs(self, step: Step) -> dict[str, str]:
        """What a step's result depends on, besides its code."""
        if isinstance(step, Check) and step.kind is CheckKind.UNIT:
            return {}
        reads = step.declared if self.declared_only and isinstance(step, Node) else step.reads
        if isinstance(step, Node) and step.refresh is Refresh.LIVE:
            # New rows need no rebuild, but a view may be bound to the columns that its inputs had.
            columns = self.column_hashes if step.fixes_columns else {}
            return {
                key: self.graph.lineage_hashes[key] + columns.get(key, "") + "@prod" * (key in self.deferred)
                for key in reads
            }
        if adds_again(step):  # it must not run because the clock rebuilt one of these
            return {key: data_version(self.version(key)) for key in reads}
        return {key: self.version(key) for key in reads}

    def why_outdated(self, step: Step) -> Reason | None:
        """Why a step is out of date as things stand, or None if it is not."""
        record = self.record(step)
        if step.id in self.missing:
            return Reason(Cause.MISSING)
        if record.failures and record.failed_code == step.code_hash and not record.hooks:
            return Reason(Cause.REJECTED if record.rejected else Cause.FAILED)
        unfinished = Cause.HOOKS if record.hooks else Cause.UNFINISHED if record.failures else None
        return self.why_stale(step) or (unfinished and Reason(unfinished))

    def why_stale(self, step: Step) -> Reason | None:
        """Why the recorded result is not that of the present code and inputs, whatever has failed since."""
        record = self.record(step)
        if not record.version:
            return Reason(Cause.NEVER_BUILT if isinstance(step, Node) else Cause.NEVER_RUN)
        if record.code != step.code_hash:
            return Reason(Cause.CODE_CHANGED)
        if record.building:
            return Reason(Cause.UNFINISHED)
        if isinstance(step, Node) and self.is_altered(step):
            return Reason(Cause.ALTERED)
        inputs = self.inputs(step)
        changed = [key for key in {**inputs, **record.inputs} if inputs.get(key) != record.inputs.get(key)]
        if record.source_signal and not changed:  # a hand edit changes the signal, and not the version
            copied = record.source_signal
            exact = [key for key in step.reads if key not in self.estimated]
            changed = [key for key in exact if self.signals.get(key, copied) != copied]
        if changed:
            return Reason(Cause.INPUT_CHANGED, tuple(changed))
        if record.estimated and not self.is_quick:
            return Reason(Cause.ESTIMATED)
        if record.windows.get("due") or record.windows.get("unsure"):
            return Reason(Cause.WINDOWS)
        return self._why_implicitly_stale(step) or self._why_behind_the_clock(step)

    def _why_behind_the_clock(self, step: Step) -> Reason | None:
        through = self.record(step).windows.get("through")
        is_behind = (
            through
            and isinstance(step, Node)
            and step.windows
            and step.windows.until(windows.now()).stop > through + 1
        )
        return Reason(Cause.NEW_WINDOW) if is_behind else None

    def is_unadopted(self, step: Step) -> bool:
        """Whether a windowed model's table was built with no record of its windows."""
        if (
            not (isinstance(step, Node) and step.windows)
            or step.key in self.missing
            or step.key in self.deferred
        ):
            return False
        return (
            bool(self.record(step).version) and self.record(step).windows.get("shape") != step.windows.shape
        )

    def _why_implicitly_stale(self, step: Step) -> Reason | None:
        changed = self.changed_implicit(step)
        if others := [read for read in changed if read.kind not in (*CLOCK, InputKind.COMMENTS)]:
            return Reason(Cause.INPUT_CHANGED, tuple(dict.fromkeys(map(str, others))))
        if clock := [read for read in changed if read.kind in CLOCK]:
            return Reason(Cause.CLOCK, (str(clock[0]),))
        if not (changed and isinstance(step, Node)):
            return None
        # Only a build tells the engine's draft which comments are the project's, and drops the others.
        in_place = step.keeps_history or set(changed[0].subject) == set(step.commented)
        return Reason(Cause.COMMENTS if in_place else Cause.COMMENTED)

    def changed_implicit(self, step: Step) -> list[Input]:
        """The implicit inputs whose change calls for running a step again."""
        recorded, now = self.record(step).implicit, self.implicit.get(step, {})
        if recorded is None:
            return []
        changed, comments = [], isinstance(step, Node) and bool(step.comments_hash)
        for name, was in recorded.items():
            read = input_named(name)
            comments = comments and read.kind is not InputKind.COMMENTS
            value = (
                self.version(*read.subject)
                if read.kind is InputKind.ASSET and read.subject[0] in step.reads
                else now.get(name, was)
            )
            if value != was and not (read.kind in NO_NEW_ROWS and adds_again(step)):
                changed.append(read)
        return changed + [Input(InputKind.COMMENTS)] * comments

    def note_rebuilt(self, node: Node) -> None:
        """Makes the steps that read an asset without depending on it out of date."""
        for step, keys in self.also_reads.items():
            for name, key in keys.items():
                if node.key in self.graph.through_views([key]):
                    self.implicit.get(step, {})[name] = "rebuilt"

    def rendered_from(self, view: Node) -> list[str]:
        """The keys of the assets whose rows a view's SQL was rendered from."""
        recorded = map(input_named, self.record(view).implicit or ())
        return [read.subject[0] for read in recorded if read.kind is InputKind.ASSET]

    def reads_estimate(self, step: Step) -> bool:
        """Whether a step's result depends on a table that has had only a quick look."""
        if not self.estimated or (isinstance(step, Node) and step.refresh is Refresh.LIVE):
            return False
        return not self.estimated.isdisjoint(self.graph.through_views(self.inputs(step).keys() & step.reads))

    def failure_hash(self, node: Node) -> str:
        """Differs whenever a change to its inputs might have fixed a build that failed."""
        return fingerprint(self.inputs(node), sorted(self.missing.intersection(node.deps)))

    def rejection_hash(self, node: Node) -> str:
        """Differs whenever a build that failed its checks might now pass them."""
        checks = self.graph.publish_checks.get(node, ())
        return fingerprint(self.inputs(node), [(check.code_hash, self.inputs(check)) for check in checks])

    def is_altered(self, node: Node) -> bool:
        """Whether something else has written to a table whose signal was recorded with its build."""
        record = self.record(node)
        recorded = record.signal and not record.building
        return bool(recorded) and self.signals.get(node.key, record.signal) != record.signal

    def has_older_history(self, node: Node) -> bool:
        """Whether a table keeps rows that other code wrote, which only a full refresh would replace."""
        record = self.record(node)
        known = bool(record.version) and node.key not in self.missing
        return (
            known and node.incremental and not node.windows and record.first_code not in ("", node.code_hash)
        )
