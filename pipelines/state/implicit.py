"""Reads the present values of implicit inputs: to record them with a step, and later to compare them."""

import hashlib
import time
from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from glob import glob
from pathlib import Path
from weakref import WeakKeyDictionary
from zoneinfo import ZoneInfo

from pipelines.core.cancellation import stop_if_cancelled
from pipelines.core.cycles import in_cycles
from pipelines.core.engine import Engine
from pipelines.core.errors import EngineError, UnreachableError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Check, CheckKind, Node, Refresh, Relation, Step, adds_again, asset_of
from pipelines.core.implicit import ABOUT_A_TABLE, Input, InputKind, input_named
from pipelines.core.naming import STATE_SCHEMA, Names
from pipelines.core.observation import Observation
from pipelines.core.records import Record
from pipelines.core.workspace import WorkspaceView

LOCAL_ZONE = "local"
_MISSING = "missing"
_UNREADABLE = "unreadable"
_DEFAULT_CLOCK_SECONDS = 3600
# For each large table that is named by hand: its hint at this process's last scan, and what that found.
_scanned: WeakKeyDictionary[Engine, dict[Relation, tuple[str, str]]] = WeakKeyDictionary()


class InputReader:
    """Asks the engines and projects, once for each input however many steps have it."""

    def __init__(self, workspace: WorkspaceView, names: Names, observed: Observation) -> None:
        self.workspace = workspace
        self.names = names
        self.observed = observed
        self._known: dict[tuple[str, Input], str] = {}

    def look(
        self, steps: Collection[Step], *, quick: bool = False, only: Collection[InputKind] = tuple(InputKind)
    ) -> None:
        """Adds to the observation the present value of each input in these steps' records."""
        observed, recorded = self.observed, {}
        for step in steps:
            record = observed.record(step)
            if (
                record.implicit
                and record.code == step.code_hash
                and asset_of(step) not in observed.unreadable
            ):
                recorded[step] = {
                    name: was
                    for name, was in record.implicit.items()
                    if was and input_named(name).kind in only
                }
        self._find_graph_tables(steps, recorded)
        for step, values in recorded.items():
            skips_queries = quick and self.workspace.config.engines[step.engine].capabilities.billed
            for name, was in values.items():
                read = input_named(name)
                if read.kind is InputKind.TIME:
                    is_due = abs(time.time() - float(was)) >= self._clock_interval(step)
                    values[name] = self.value(step, read) if is_due else was
                elif read.kind is not InputKind.ASSET and not (
                    skips_queries and read.kind is InputKind.CATALOG
                ):
                    values[name] = self._value_or_error(step, read)
            observed.implicit[step] = values

    def _find_graph_tables(self, steps: Iterable[Step], recorded: dict[Step, dict[str, str]]) -> None:
        """Finds the assets that steps read and do not depend on. Those that read each other stop counting."""
        graph, found = self.observed.graph, dict[tuple[Step, Step], list[str]]()
        for step in steps:
            # Linking has made dependencies of what is foreseen for an asset, and not for a check.
            foreseen = [read.name for read in step.implicit] if isinstance(step, Check) else []
            for name in dict.fromkeys([*recorded.get(step, ()), *foreseen]):
                key = self.key_of(step, input_named(name))
                if key and key not in step.reads and not graph.nodes[key].external:
                    found.setdefault((step, graph.nodes[key]), []).append(name)
        circular = in_cycles(graph.needs, found)
        for (step, asset), names in found.items():
            for name in names:
                if (step, asset) in circular:
                    recorded.get(step, {}).pop(name, None)
                else:
                    self.observed.also_reads.setdefault(step, {})[name] = asset.id

    def _clock_interval(self, step: Step) -> float:
        """The shortest that is set on the step's asset or a view that it reads, or else its project's."""
        graph, projects = self.observed.graph, self.workspace.config.projects
        nodes = [graph.nodes[key] for key in graph.through_views(step.reads)]
        nodes = [graph.nodes[asset_of(step)], *(node for node in nodes if node.refresh is Refresh.LIVE)]
        own = [node.clock_interval for node in nodes if node.clock_interval is not None]
        of_projects = [projects[each.project].clock_interval for each in (step, *nodes) if each.project]
        return min(own or of_projects, default=_DEFAULT_CLOCK_SECONDS)

    def key_of(self, step: Step, read: Input) -> str | None:
        """The asset that an input is about, if it is about one."""
        if read.kind not in ABOUT_A_TABLE:
            return None
        table = Relation(*read.subject)
        capabilities = self.workspace.config.engines[step.engine].capabilities
        for node in self.observed.graph.by_table_name.get((step.engine, table.name.lower()), ()):
            if capabilities.same_table(self.names.relation(node.key), table):
                return node.key
        return None

    def _value_or_error(self, step: Step, read: Input) -> str:
        try:
            return self.value(step, read)
        except UnreachableError as error:
            self.observed.unreadable[asset_of(step)] = str(error)
        except EngineError:  # this counts as a change, and the build reports the engine's error
            pass
        return _UNREADABLE

    def value(self, step: Step, read: Input) -> str:
        """A text that differs whenever the input does. It is never empty."""
        engine, subject = self.workspace.engine(step.engine), read.subject
        match read.kind:
            case InputKind.DEFINITION:
                return self.workspace.project(step.project or "").definition_hash(subject)
            case InputKind.COMMENTS:
                return step.comments_hash if isinstance(step, Node) and step.comments_hash else _MISSING
            case InputKind.ASSET:
                return self.observed.version(*subject)
            case InputKind.TIME:
                return f"{time.time():.3f}"
            case InputKind.DATE if subject:
                return _today(*subject)
            case InputKind.EXISTS if (key := self.key_of(step, read)) in step.reads:
                return _MISSING if key in self.observed.missing else "exists"
            case InputKind.FILES:
                folder = self.workspace.config.folder_of(step.project)
                # A query of a missing file would end the transaction, and a pre-hook may yet write it.
                if not glob(subject[0].split("'")[1], root_dir=folder, recursive=True):
                    return _MISSING
                return engine.signals.read_files(f"SELECT * FROM {subject[0]}", folder)
            case InputKind.FILE:
                return _file_hash(self.workspace.config.folder_of(step.project), *subject)
            case InputKind.TABLES:
                return self._listing(step, [(subject[0], name) for name in engine.tables(*subject)])
            case InputKind.CATALOG:
                with engine.reading_files(subject[0], self.workspace.config.folder_of(step.project)):
                    return self._listing(step, [tuple(row.values()) for row in engine.query(subject[0])])
            case InputKind.ROWS if self.observed.is_quick and not adds_again(step):
                return self._rows_at_a_glance(step.engine, read)
        return self._once(step.engine, read)

    def _rows_at_a_glance(self, name: str, read: Input) -> str:
        """Scans a large table again only when its hint has changed."""
        engine, table = self.workspace.engine(name), Relation(*read.subject)
        hint = engine.kind(table) == "table" and engine.signals.hints({table: None}).get(table)
        scanned = _scanned.setdefault(engine, {})
        if hint and scanned.get(table, ("", ""))[0] != hint.token:
            scanned[table] = hint.token, self._ask_engine(name, read)
        return scanned[table][1] if hint else self._once(name, read)

    def _once(self, name: str, read: Input) -> str:
        if (name, read) not in self._known:
            self._known[name, read] = self._ask_engine(name, read)
        return self._known[name, read]

    def _ask_engine(self, name: str, read: Input) -> str:
        stop_if_cancelled()
        engine = self.workspace.engine(name)
        if read.kind is InputKind.DATE:
            return engine.today()
        if read.kind is InputKind.SCHEMAS:
            schemas = {schema.lower() for schema in engine.schemas() if not schema.endswith(STATE_SCHEMA)}
            return fingerprint([each.lower() in schemas for each in read.subject] or sorted(schemas))
        table = Relation(*read.subject)
        if not engine.kind(table):
            return _MISSING
        if read.kind is InputKind.COLUMNS:
            return fingerprint(list(engine.columns(table).items()))
        return fingerprint(engine.signals.read(table)) if read.kind is InputKind.ROWS else "exists"

    def _listing(self, step: Step, rows: Iterable[tuple[object, ...]]) -> str:
        """Leaves out the tables that building the step leads to, or each build would call for another."""
        later = {self.names.relation(key)[:2] for key in self.observed.graph.downstream([asset_of(step)])}

        def counts(row: list[str]) -> bool:
            is_ours = any("__dbt_" in cell or cell.endswith(STATE_SCHEMA) for cell in row)
            return not (
                is_ours or any(name in row and (schema in row or not row[1:]) for schema, name in later)
            )

        return fingerprint(sorted(filter(counts, ([str(cell) for cell in row] for row in rows))))


def _file_hash(folder: Path, pattern: str) -> str:
    digests = {}
    for name in sorted(glob(pattern, root_dir=folder, recursive=True)):
        try:
            if (folder / name).is_file():
                with (folder / name).open("rb") as file:
                    digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            digests[name] = _UNREADABLE
    return fingerprint(digests)


def _today(zone: str) -> str:
    """A zone that only the engine knows, such as an offset, changes its date on some full hour."""
    if zone == LOCAL_ZONE:
        return f"{datetime.now():%F}"
    try:
        return f"{datetime.now(ZoneInfo(zone)):%F}"
    except (KeyError, ValueError, OSError):
        return f"{datetime.now(ZoneInfo('UTC')):%F %H}"


class StepInputs:
    """The `InputLog` of one build or check. Its `values` go into the step's record."""

    def __init__(self, workspace: WorkspaceView, names: Names, observed: Observation, step: Step) -> None:
        self._reader = InputReader(workspace, names, observed)
        self._step = step
        self._graph = observed.graph
        self._capabilities = workspace.config.engines[step.engine].capabilities
        self._is_view = isinstance(step, Node) and step.refresh is Refresh.LIVE
        self.values: dict[str, str] = {}

    @property
    def recorded(self) -> dict[str, str] | None:
        """None keeps a record in format 1, where `adopt_earlier_records` would find nothing to add to it."""
        step = self._step
        return (
            self.values
            if self.values or step.implicit or (isinstance(step, Node) and step.tool == "dbt")
            else None
        )

    @cached_property
    def _covered(self) -> set[str]:
        """The assets whose versions the step's record has anyway."""
        return set(self._step.reads) if self._is_view else self._graph.through_views(self._step.reads)

    def begin(self) -> None:
        """Adds what needs no builder to tell: the step's comments, and what the views under it read."""
        step = self._step
        if isinstance(step, Node) and step.comments_hash:
            self.add(Input(InputKind.COMMENTS, step.commented))
        if self._is_view or (isinstance(step, Check) and step.kind is not CheckKind.DATA):
            return
        for node in (self._graph.nodes[key] for key in sorted(self._covered)):
            if node.refresh is Refresh.LIVE and node.engine == step.engine and not node.self_changing:
                for name, value in (self._reader.observed.record(node).implicit or {}).items():
                    if not value:
                        self.add(input_named(name))

    def add(self, read: Input) -> None:
        if not (kept := self._kept(read)) or kept.name in self.values:
            return
        if self._is_view and kept.passes_through_views:
            self.values[kept.name] = ""
            return
        try:
            self.values[kept.name] = self._reader.value(self._step, kept)
        except EngineError as error:
            if self._capabilities.transactions or isinstance(error, UnreachableError):
                raise EngineError(f"Cannot tell when {kept} changes. The engine said: {error}") from None
            self.values[kept.name] = _UNREADABLE

    def discard(self, read: Input) -> None:
        self.values.pop(read.name, None)

    def __contains__(self, read: object) -> bool:
        return isinstance(read, Input) and read.name in self.values

    def _kept(self, read: Input) -> Input | None:
        step, graph = self._step, self._graph
        if read.kind is InputKind.FILES:
            is_declared = any(read.subject[0] in graph.nodes[key].sql for key in self._covered)
            return None if is_declared else read
        if read.kind in ABOUT_A_TABLE and read.subject[0].endswith(STATE_SCHEMA):
            return None
        if not (key := self._reader.key_of(step, read)):
            return read
        if key not in self._covered:
            # What the last run left in a later table is no reason to run again.
            asset = graph.nodes[asset_of(step)]
            is_later = key == asset.key or key in asset.reads_previous
            return None if is_later or (step is asset and asset.key in graph.upstream([key])) else read
        if not (self._is_view and isinstance(step, Node) and read.rendered):
            return None
        if read.kind is InputKind.COLUMNS and (step.fixes_columns or self._capabilities.self_updating_views):
            return None
        return Input(InputKind.ASSET, (key,), True) if read.kind is InputKind.ROWS else read


def has_edited_definition(workspace: WorkspaceView, step: Step, record: Record) -> bool:
    """Whether a part of its project that a step's Jinja read, such as a column's `meta`, has changed."""
    recorded = ((input_named(name), was) for name, was in (record.implicit or {}).items())
    return record.code in (step.code_hash, step.production_hash) and any(
        workspace.project(step.project or "").definition_hash(read.subject) != was
        for read, was in recorded
        if read.kind is InputKind.DEFINITION
    )


def adopt_earlier_records(reader: InputReader, steps: Collection[Step]) -> None:
    """A record from before implicit inputs were kept counts as up to date, and is watched from now on.

    It gets the present values of the inputs that its project foresees.
    """
    observed = reader.observed
    declared = replace(observed, declared_only=True)
    earlier = (
        step for step in steps if observed.record(step).implicit is None and observed.record(step).version
    )
    for step in observed.graph.in_order(earlier):
        record = observed.record(step)
        if record.code != step.code_hash or asset_of(step) in observed.unreadable:
            continue
        log = StepInputs(reader.workspace, reader.names, observed, step)
        try:
            log.begin()
            for read in step.implicit:
                log.add(read)
        except EngineError:  # the next look tries again
            continue
        inputs = dict(record.inputs)
        if observed.graph.has_undeclared:
            old = declared.inputs(step)
            inputs |= {k: now for k, now in observed.inputs(step).items() if inputs.get(k) == old.get(k)}
        if log.recorded is not None or inputs != record.inputs:
            observed.before_upgrade.setdefault(step, record)
            observed.records[step] = replace(record, inputs=inputs, implicit=log.recorded)
