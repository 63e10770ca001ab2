"""Keeps the records true while a tool's own command writes to the graph's tables."""

import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from pipelines.core.engine import Claim
from pipelines.core.errors import EngineError, UsageError
from pipelines.core.graph import Node, Relation
from pipelines.core.implicit import InputLog
from pipelines.core.naming import Names
from pipelines.core.observation import Observation
from pipelines.core.records import Record
from pipelines.sql.statement import Statement
from pipelines.sql.tokens import syntax_of, tokenize
from pipelines.state.implicit import StepInputs
from pipelines.state.observer import Observer
from pipelines.state.records import StepRecords
from pipelines.tools.dbt.outside_build import OutsideBuild
from pipelines.workspace import Workspace

_LEAVE_THE_ROWS = ("ANALYZE", "CLUSTER", "COMMENT", "GRANT", "LOCK", "REINDEX", "REVOKE", "VACUUM")
_KEEP_HISTORY = ("incremental", "snapshot")
_ALWAYS_REDEFINED = ("table", "view", "external", "function")


def built_on(names: Names, engine: str) -> list[Node]:
    """The assets on an engine whose records alone say what they hold. A transfer is watched for edits."""
    nodes = (node for node in names.graph.nodes.values() if node.engine == engine and not node.external)
    return [node for node in nodes if node.tool in ("dbt", "dataform") and node.key not in names.deferred]


class OutsideBuilds:
    """A table's record is changed before the table is, so a killed command leaves it out of date."""

    def __init__(
        self,
        workspace: Workspace,
        names: Names,
        engine: str,
        claims: Mapping[str, Claim],
        *,
        is_a_build: bool,
    ) -> None:
        """With no `claims`, every write to a table of the graph is refused.

        A build's hooks are part of the project's code, so a table that they write stays up to date. Any
        other write makes it differ from what its code gives.
        """
        self._workspace = workspace
        self._names = names
        self._settings = names.config.engines[engine]
        self._claims = claims
        self._is_a_build = is_a_build
        self._records = StepRecords(workspace, names, claims)
        self._tables = {self._place(names.relation(node.key)): node for node in built_on(names, engine)}
        self._seen = Observation(names.graph)  # the sources' signals, as first read
        self._under_way: set[Node] = set()
        self._changed: set[Node] = set()  # those that got a new version since the last build began
        self._lock = threading.Lock()

    @contextmanager
    def building(self, build: OutsideBuild) -> Iterator[tuple[InputLog, Callable[[], None]]]:
        """Surrounds the tool's build of an asset. Yields a log for what it reads, and a call for success."""
        node = self._names.graph.nodes[build.key]
        if node.key in self._names.deferred:
            raise UsageError(
                f"{node.key} was not built, as this branch defers it to production. Leave it out of the "
                "selection, or set PIPELINES_DEFER=false."
            )
        observed = Observer(self._workspace, self._names).observe([node], self._seen)
        if problem := next(iter(observed.unreadable.values()), None):
            raise EngineError(problem)
        self._seen.hints.update(observed.hints)
        self._seen.signals.update(observed.signals)
        before, exists = observed.record(node), node.key not in observed.missing
        keeps_rows = exists and (node.kind == "snapshot" or (node.incremental and not build.full_refresh))
        self._refuse_lasting_harm(node, build, keeps_rows)
        inputs = StepInputs(self._workspace, self._names, observed, node)
        inputs.begin()
        mark = replace(before, version=before.version and _new_version())
        # An append that adds no real rows must not be made up for by running it again.
        if not (keeps_rows and node.appends and build.partial):
            lacks_rows = bool(build.partial) and build.partial != "clone"
            creating = node.incremental and not keeps_rows and (lacks_rows or node.in_batches)
            mark = mark.begun(node.code_hash, creating=creating)
        # The windows' records do not follow this build. They go with the old table, and otherwise stand.
        kept = before.windows if keeps_rows else {}
        mark = replace(mark, windows=kept and {**kept, "unsure": True})
        with self._lock:
            self._under_way.add(node)
            self._changed.clear()
        self._records.write({node: mark})

        def succeeded() -> None:
            # An incremental that was made without its rows still lacks them after an ordinary run.
            is_whole = not (build.partial or (keeps_rows and before.creating))
            if is_whole and self._is_as_coded(node, observed, build):
                record = Record(
                    version=_new_version(),
                    code=node.code_hash,
                    inputs=observed.inputs(node),
                    implicit=inputs.recorded,
                    first_code=before.first_code if keeps_rows else node.code_hash,
                    source_code=observed.graph.source_code(node),
                    detail=before.detail,
                    windows=kept and {**kept, "due" if before.code == node.code_hash else "unsure": True},
                )
                self._records.write({node: record})

        try:
            yield inputs, succeeded
        finally:
            self._under_way.discard(node)

    def _is_as_coded(self, node: Node, observed: Observation, build: OutsideBuild) -> bool:
        """dbt keeps the old definition of a seed's columns, of a materialized view and of a streaming job."""
        if node.kind in _KEEP_HISTORY:
            return True
        if self._settings.capabilities.self_updating_views:
            return False
        is_new = build.full_refresh or node.key in observed.missing
        return is_new or node.kind in _ALWAYS_REDEFINED or observed.record(node).code == node.code_hash

    def _refuse_lasting_harm(self, node: Node, build: OutsideBuild, keeps_rows: bool) -> None:
        """Refuses what no later run could put right without discarding the table's history."""
        flag = f"--{build.partial}"
        if node.incremental and keeps_rows and build.partial == "sample":
            problem = f"{flag} would make later runs skip the rows that it leaves out. Add --full-refresh"
        elif build.partial in ("empty", "sample") and keeps_rows and build.closes_missing_rows:
            problem = f"{flag} would record the rows that it leaves out as deleted. Exclude the snapshot"
        elif (
            build.partial in ("empty", "sample")
            and node.incremental
            and not (keeps_rows or build.can_refresh)
        ):
            problem = f"with full_refresh: false, what {flag} makes could not be replaced. Exclude the model"
        elif keeps_rows and node.appends and node.engine in self._names.config.migrations:
            problem = "it may rely on its former engine to merge rows. Build it with `pipelines build`"
        else:
            return
        raise UsageError(f"{node.key} was not built: {problem}.")

    def note_write(self, statement: Statement, table: Relation | None) -> None:
        """Told of each write before it commits. `table` is None if the statement does not show it."""
        if table:
            node = self._tables.get(self._place(table))
            nodes = [node] if node and node not in self._under_way else []
        else:
            nodes = [] if self._under_way else list(self._tables.values())
        if not (nodes := [node for node in nodes if node not in self._changed]):
            return
        tokens = tokenize(statement.text, syntax_of(self._settings.capabilities.dialect))
        words = [token.word for token in tokens[:3]]
        if "".join(words[:1]) in _LEAVE_THE_ROWS or "INDEX" in words:
            return
        if not table and (self._is_a_build or words[:1] != ["CALL"]):
            nodes = [node for node in nodes if node.relation.name.lower() in statement.text.lower()]
        if nodes and not self._claims:
            raise UsageError(
                f"This command may only read, and it would write to {nodes[0].key}. Use `run-operation`."
            )
        with self._lock:
            changed = {
                step: replace(
                    record,
                    version=_new_version(),
                    building=record.building or self._is_spoilt(step),
                    windows=record.windows
                    and {**record.windows, **({"unsure": True} if self._is_spoilt(step) else {})},
                )
                for step, record in self._records.read(nodes).items()
                if record.version and isinstance(step, Node)
            }
            self._records.write(dict(changed.items()))
            self._changed.update(nodes)

    def _is_spoilt(self, node: Node) -> bool:
        """Running an append again would not undo a write, and might double its rows."""
        return not (self._is_a_build or node.appends)

    def _place(self, table: Relation) -> tuple[str, ...]:
        parts = table.database or self._settings.default_database or "", table.schema, table.name
        return tuple(part.lower() for part in parts)


def _new_version() -> str:
    return uuid.uuid4().hex[:20]
