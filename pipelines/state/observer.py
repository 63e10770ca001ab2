"""The first phase of every run and every plan."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from pipelines.core.cancellation import stop_if_cancelled
from pipelines.core.errors import EngineError, UnreachableError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Node, Refresh, Step, asset_of, by_engine
from pipelines.core.naming import Names
from pipelines.core.observation import Observation
from pipelines.core.workspace import WorkspaceView
from pipelines.sql.branch_files import BranchFiles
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
        self, steps: Collection[Step], signals: Mapping[str, str] | None = None, *, quick: bool = False
    ) -> Observation:
        """The state of `steps` and of all before them. `signals` are recent readings to use again.

        A `quick` look does not search for hand edits of the tables that transfers copy.
        """
        graph, observed = self._graph, Observation(self._graph, deferred=self._names.deferred)
        read = graph.through_views({key for step in steps for key in step.reads})
        wanted = {key for key in read if graph.nodes[key].watched}
        wanted |= {step.id for step in steps if self.is_mirror(step)}
        for name, engine_steps in by_engine(graph.with_needs(steps)).items():
            engine = self._workspace.engine(name)
            nodes = [step for step in engine_steps if isinstance(step, Node)]
            relations = {node.key: self._names.relation(node.key) for node in nodes if node.has_table}
            try:
                with engine.hold():
                    observed.records.update(StepRecords(self._workspace, self._names).read(engine_steps))
                    existing = engine.kinds(relations.values())
                    observed.missing.update(key for key in relations if relations[key] not in existing)
                    for node in nodes:
                        if node in steps:
                            self.read_input_columns(observed, node)
                        is_old = node.tool == "transfer" and has_earlier_signal(engine, observed.record(node))
                        if (node.key in wanted or is_old) and node.key not in observed.missing:
                            self._note_signal(observed, node, (signals or {}) if node.watched else {})
            except EngineError as error:
                observed.unreadable.update({asset_of(step): str(error) for step in engine_steps})
        upgrade_records(replace(observed, declared_only=True))
        reader = InputReader(self._workspace, self._names, observed)
        adopt_earlier_records(
            reader, {*steps, *(n for key in read if (n := graph.nodes[key]).refresh is Refresh.LIVE)}
        )
        reader.look(steps, quick=quick)
        for node in () if quick else graph.source_checks:
            before = (graph.nodes[key] for key in graph.upstream([node.key])) if node in steps else ()
            if before and not any(
                each in steps and not each.external and observed.why_outdated(each) for each in before
            ):
                self.look_for_edits(observed, node)  # otherwise this waits until the transfer's turn
        return observed

    def look_for_edits(self, observed: Observation, transfer: Node) -> None:
        """Reads the signals at both ends of a transfer that nothing else shows to be out of date."""
        config, record = self._workspace.config.transfers[transfer.key], observed.record(transfer)
        source = self._graph.nodes[config.source]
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
            folder = config.folder_of(node.project)
            sql = node.sql if node.external else ""
            if sql and self._names.schemas and engine.files_folder:
                sql = BranchFiles(engine, self._names).rewrite(sql, {}, folder)
            return sql and engine.signals.read_files(sql, folder)
        stream = config.streams.get(node.key)
        return engine.signals.read(
            self._names.relation(node.key), subscription=stream.subscription if stream else None
        )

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
                    columns = self._workspace.engine(node.engine).columns(self._names.relation(key))
                    observed.column_hashes[key] = fingerprint(list(columns.items()))

    def note_if_dropped(self, observed: Observation, node: Node) -> None:
        """Looks again for a view that the engine may have dropped along with a replaced table."""
        engine = self._workspace.engine(node.engine)
        if node.has_table and engine.capabilities.bound_views:
            with suppress(EngineError):
                if engine.kind(self._names.relation(node.key)):
                    return
            observed.missing.add(node.key)

    def _note_signal(self, observed: Observation, node: Node, recent: Mapping[str, str]) -> None:
        try:
            observed.signals[node.key] = recent.get(node.key) or self.signal(node)
        except UnreachableError:
            raise
        except EngineError as error:
            observed.unreadable[node.key] = _unreadable(node, error)


def _unreadable(node: Node, error: EngineError) -> str:
    return (
        f"{node.file}: cannot tell whether {node.key} has changed, so what reads it must wait. "
        f"Make it readable to engine '{node.engine}', which said: {error}"
    )
