"""The first phase of every run and every plan."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from pipelines.core.cancellation import stop_if_cancelled
from pipelines.core.errors import EngineError, UnreachableError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Node, Refresh, Step, asset_of, by_engine
from pipelines.core.hints import Hint
from pipelines.core.naming import Names
from pipelines.core.observation import Observation
from pipelines.core.workspace import WorkspaceView
from pipelines.sql.branch_files import BranchFiles
from pipelines.state.estimates import Estimates, can_build_on_estimate
from pipelines.state.implicit import InputReader, adopt_earlier_records
from pipelines.state.records import StepRecords
from pipelines.state.upgrade import has_earlier_signal, upgrade_records


class Observer:
    """Reads records, signals and what exists from the engines. It writes nothing."""

    def __init__(self, workspace: WorkspaceView, names: Names) -> None:
        self._workspace = workspace
        self._names = names
        self._graph = names.graph

    def observe(
        self,
        steps: Collection[Step],
        recent: Observation | None = None,
        *,
        quick: bool = False,
        to_build: bool = False,
    ) -> Observation:
        """The state of `steps` and of all before them. The signals of a `recent` look are used again.

        A `quick` look scans no large table, and does not search for hand edits of the tables that transfers
        copy. If it is made `to_build`, it does scan a table whose readers must not be built on an estimate.
        """
        graph = self._graph
        observed = Observation(graph, is_quick=quick, deferred=self._names.deferred)
        read = graph.through_views({key for step in steps for key in step.reads})
        wanted = {key for key in read if graph.nodes[key].watched}
        wanted |= {step.id for step in steps if self.is_mirror(step)}
        copied = {key for step in steps if step.tool == "transfer" for key in (step.id, *step.reads)}
        copied = graph.through_views(copied)
        for name, engine_steps in by_engine(graph.with_needs(steps)).items():
            engine = self._workspace.engine(name)
            nodes = [step for step in engine_steps if isinstance(step, Node)]
            relations = {node.key: self._names.relation(node.key) for node in nodes if node.has_table}
            try:
                with engine.hold():
                    observed.records.update(StepRecords(self._workspace, self._names).read(engine_steps))
                    existing = engine.kinds(relations.values())
                    observed.missing.update(key for key in relations if relations[key] not in existing)
                    stored = [key for key in relations if existing.get(relations[key], "view") != "view"]
                    self._note_hints(observed, [k for k in stored if k in wanted or k in copied], recent)
                    for node in nodes:
                        if node in steps:
                            self.read_input_columns(observed, node)
                        is_old = node.tool == "transfer" and has_earlier_signal(engine, observed.record(node))
                        if (node.key in wanted or is_old) and node.key not in observed.missing:
                            self._note_signal(observed, node, recent)
            except EngineError as error:
                observed.unreadable.update({asset_of(step): str(error) for step in engine_steps})
                observed.unreachable.update([name] * isinstance(error, UnreachableError))
        self._estimate(observed, recent, to_build=to_build)
        upgrade_records(replace(observed, declared_only=True))
        reader = InputReader(self._workspace, self._names, observed)
        if not observed.estimated:  # an earlier record can be matched only with exact signals
            views = (node for key in read if (node := graph.nodes[key]).refresh is Refresh.LIVE)
            adopt_earlier_records(reader, {*steps, *views})
        reader.look(steps, quick=quick)
        observed.unverified.update(step.id for step in steps if observed.is_unadopted(step))
        for node in () if quick else graph.source_checks:
            before = (graph.nodes[key] for key in graph.upstream([node.key])) if node in steps else ()
            if before and not any(
                each in steps and not each.external and observed.why_outdated(each) for each in before
            ):
                self.look_for_edits(observed, node)  # otherwise this waits until the transfer's turn
        return observed

    def observe_again(
        self, steps: Collection[Step], recent: Observation | None, *, quick: bool, to_build: bool = False
    ) -> Observation:
        """Uses `recent` only if no step has run since, as that run may have read newer data than it shows."""
        observed = self.observe(steps, recent, quick=quick, to_build=to_build)
        if recent and any(observed.record(step).version != recent.record(step).version for step in steps):
            return self.observe(steps, quick=quick, to_build=to_build)
        return observed

    def look_for_edits(self, observed: Observation, transfer: Node) -> None:
        """Reads the signals at both ends of a transfer that nothing else shows to be out of date."""
        config, record = self._workspace.config.transfers[transfer.key], observed.record(transfer)
        source = self._graph.nodes[config.source]
        tables = self._graph.through_views([source.key, transfer.key])
        if observed.is_quick and observed.hints.keys() & tables:
            return
        try:
            for node in (source, transfer):
                if node.key not in {*observed.signals, *observed.missing, *observed.unreadable}:
                    observed.signals[node.key] = self.signal(node)
        except EngineError as error:
            observed.unreadable[transfer.key] = _unreadable(node, error)
            observed.unverified.add(transfer.key)  # if a run is under way, the transfer reports the error
        # Release 0.1.0 did not record these. Without a key or transactions, only a rewrite could compare.
        lacks_signal = not (record.signal and (record.source_signal or source.external))
        if lacks_signal and (config.key or self._workspace.engine(transfer.engine).capabilities.transactions):
            observed.unverified.add(transfer.key)

    def is_mirror(self, step: Step) -> bool:
        """Whether every look, a quick one too, watches a table for stray writes."""
        transfer = self._workspace.config.transfers.get(step.id)
        return transfer is not None and not transfer.append_only

    def signal(self, node: Node) -> str:
        stop_if_cancelled()
        config, engine = self._workspace.config, self._workspace.engine(node.engine)
        if not node.has_table:  # a source may read files in place of a table
            sql = self.files_query(node)
            return sql and engine.signals.read_files(sql, config.folder_of(node.project))
        stream = config.streams.get(node.key)
        return engine.signals.read(
            self._names.relation(node.key), subscription=stream.subscription if stream else None
        )

    def files_query(self, node: Node) -> str:
        """What a source with no table reads, if anything."""
        engine, sql = self._workspace.engine(node.engine), node.sql if node.external else ""
        if sql and self._names.schemas and engine.files_folder:
            return BranchFiles(engine, self._names).rewrite(
                sql, {}, self._workspace.config.folder_of(node.project)
            )
        return sql

    def arrival(self, node: Node) -> str | None:
        """As in `Observation`, with no scan of a large table. None if the table does not exist."""
        engine = self._workspace.engine(node.engine)
        if node.has_table and not (kind := engine.kind(self._names.relation(node.key))):
            return None
        hint = node.has_table and kind != "view" and self.hints([node.key]).get(node.key)
        return hint.token if hint else self.signal(node)

    def append_signal(self, node: Node) -> str:
        """Differs once rows have been appended to a model's table."""
        stop_if_cancelled()
        return self._workspace.engine(node.engine).signals.read_for_append(self._names.relation(node.key))

    def may_land_unseen(self, node: Node) -> bool:
        return self._workspace.config.engines[node.engine].capabilities.orphans_appends

    def note_build(self, node: Node) -> str:
        return self._workspace.engine(node.engine).note_build(self._names.relation(node.key))

    def settle_build(self, observed: Observation, node: Node) -> bool:
        """Waits for the statements of an unfinished build. Returns False if its write surely did not land."""
        note = observed.record(node).write.get("note")
        return not note or self._workspace.engine(node.engine).settle_build(
            self._names.relation(node.key), note
        )

    def read_input_columns(self, observed: Observation, view: Node) -> None:
        """Notes the columns of what `view` reads, if it must be built again to show new ones."""
        for key in view.deps if view.fixes_columns else ():
            node = self._graph.nodes[key]
            if node.has_table and key not in observed.missing:
                with suppress(EngineError):  # building the view will report it
                    engine, table = self._workspace.engine(node.engine), self._names.relation(key)
                    # A translation also lists the tables that a wildcard matches.
                    shards = () if engine.capabilities.dialect == "bigquery" else engine.shards(table)
                    names = [shard.name for shard in shards]
                    observed.column_hashes[key] = fingerprint([*engine.columns(table).items(), *names])

    def note_if_dropped(self, observed: Observation, node: Node) -> None:
        """Looks again for a view that the engine may have dropped along with a replaced table."""
        engine = self._workspace.engine(node.engine)
        if node.has_table and engine.capabilities.bound_views:
            with suppress(EngineError):
                if engine.kind(self._names.relation(node.key)):
                    return
            observed.missing.add(node.key)

    def hints(self, keys: Collection[str]) -> dict[str, Hint]:
        """A quick look at those of some tables, all on one engine, that are large."""
        streams, relations = self._workspace.config.streams, {key: self._names.relation(key) for key in keys}
        cursors = {table: streams[key].cursor if key in streams else None for key, table in relations.items()}
        engines = {self._workspace.engine(self._graph.nodes[key].engine) for key in keys}
        found = {table: hint for engine in engines for table, hint in engine.signals.hints(cursors).items()}
        return {key: found[table] for key, table in relations.items() if table in found}

    def _note_hints(self, observed: Observation, keys: Collection[str], recent: Observation | None) -> None:
        """A hint is read before its table's signal, so that a change between the two is not lost."""
        known = {key for key in keys if recent and key in recent.signals and self._graph.nodes[key].watched}
        if recent:
            observed.hints.update({key: recent.hints[key] for key in known & recent.hints.keys()})
        with suppress(EngineError):  # reading the signals will report it
            observed.hints.update(self.hints([key for key in keys if key not in known]))

    def _note_signal(self, observed: Observation, node: Node, recent: Observation | None) -> None:
        if observed.is_quick and node.key in observed.hints:
            if node.watched:
                observed.estimated.add(node.key)
            return
        signal = recent.signals.get(node.key) if recent else None
        if not (
            signal and (node.watched or signal == observed.record(node).signal)
        ):  # a run may have written
            signal = None
        try:
            observed.signals[node.key] = signal or self.signal(node)
        except UnreachableError:
            raise
        except EngineError as error:
            observed.unreadable[node.key] = _unreadable(node, error)

    def _estimate(self, observed: Observation, recent: Observation | None, *, to_build: bool) -> None:
        """Gives signals to the large tables that a quick look has passed over. No engine may be held."""
        estimates = Estimates(self._workspace, self._names)
        for key in sorted(observed.estimated):
            if to_build and not can_build_on_estimate(self._names, key):
                observed.estimated.remove(key)
            if recent and key in recent.signals and key in recent.hints:
                observed.signals[key] = recent.signals[key]
            elif key in observed.estimated:
                observed.signals[key] = estimates.signal(key, observed.hints[key].token)
            else:
                try:
                    observed.signals[key] = self.signal(self._graph.nodes[key])
                except EngineError as error:
                    observed.unreadable[key] = _unreadable(self._graph.nodes[key], error)


def _unreadable(node: Node, error: EngineError) -> str:
    return (
        f"{node.file}: cannot tell whether {node.key} has changed, so what reads it must wait. "
        f"Make it readable to engine '{node.engine}', which said: {error}"
    )
