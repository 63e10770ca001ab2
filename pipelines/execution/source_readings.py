"""Finds which version of its sources each step really read, as they may change during a run."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from pipelines.core.builder import RunContext
from pipelines.core.errors import EngineError
from pipelines.core.graph import Node, Refresh, Step, adds_again
from pipelines.core.observation import Observation
from pipelines.sql.tokens import Token
from pipelines.state.observer import Observer
from pipelines.state.recorder import Recorder

_UNKNOWN = "changed during the run"  # equals no signal and no version, so the step stays out of date
_BEFORE_A_WRITTEN_TABLE = {"INSERT", "INTO", "UPDATE", "DELETE", "MERGE", "TRUNCATE", "COPY", "TABLE"}
_KEPT_IN_STAGING_NAMES = 20  # letters of a model's name


class SourceReadings:
    """The present signals of a run's sources. The run's observation keeps those that it was planned with."""

    def __init__(self, run: RunContext, observed: Observation) -> None:
        self.run = run
        self.observed = observed
        self._observer = Observer(run.workspace, run.names)
        # What is built on an estimate runs again after an exact look, whatever it read.
        exact = observed.signals.keys() - observed.estimated
        self._watched = [node for key in exact if (node := observed.graph.nodes[key]).watched]
        tables = {node: run.names.relation(node.key) for node in self._watched if node.external}
        self._by_name = {(n.engine, t.schema.lower(), t.name.lower()): n for n, t in tables.items()}
        self._written: set[Node] = set()  # by the run's own hooks and operations

    def is_cheap(self, source: Node) -> bool:
        return source.has_table and self.run.workspace.engine(source.engine).signals.knows_outside_writes

    def signal(self, source: Node) -> str | None:
        """None if the table does not exist."""
        engine, table = self.run.workspace.engine(source.engine), self.run.names.relation(source.key)
        if source.key not in self.observed.signals or source in self._written:
            return None if source.has_table and not engine.kind(table) else self._observer.signal(source)
        return engine.signals.reread(table) if self.is_cheap(source) else self._observer.signal(source)

    def seems_unchanged(self, source: Node) -> bool:
        """Whether a large table's hint and statistics are as they were. The run's last look is exact."""
        hint = self.observed.hints.get(source.key)
        if not (hint and hint.activity) or source in self._written:
            return False
        return self._observer.hints([source.key]).get(source.key) == hint

    def lock_for_reading(self, source: Node) -> None:
        engine, table = self.run.workspace.engine(source.engine), self.run.names.relation(source.key)
        if source.has_table and source.key in self.observed.signals and source not in self._written:
            engine.signals.lock_for_reading(table)

    def note_writes(self, engine: str, tokens: Sequence[Token]) -> bool:
        """Returns whether a statement writes to a source, which the engine takes for no outside write."""
        names = (
            [part.lower() for part in token.parts[-2:]]
            for place, token in enumerate(tokens[1:])
            if token.is_name
            and tokens[place - (tokens[place].word == "FROM")].word in _BEFORE_A_WRITTEN_TABLE
        )
        written = {node for name in names if (node := self._by_name.get((engine, name[0], name[-1])))}
        self._written |= written
        return bool(written)

    def mark_stale_if_changed(self, ran: Iterable[Step], recorder: Recorder) -> None:
        """At a run's end, catches the changes that steps do not look for, as in files or on BigQuery.

        Otherwise a source that later changes back would leave its readers looking up to date.
        """
        observed, changed = self.observed, set()
        for node in self._watched:
            with suppress(EngineError):
                is_large = node.external and node.key in observed.hints
                if (self.signal(node) if is_large else self._observer.signal(node)) != observed.signals[
                    node.key
                ]:
                    changed.add(node.key)
        for step in ran if changed else ():
            record = observed.record(step)
            read = [key for key in record.inputs if record.inputs[key] == observed.version(key)]
            stale = [key for key in read if changed & observed.graph.through_views([key])]
            if stale and not adds_again(step):
                recorder.put(
                    step, replace(record, inputs={**record.inputs, **dict.fromkeys(stale, _UNKNOWN)})
                )


class StepReading:
    """Looks at one step's sources as it starts, just before it reads them, and when it has done so."""

    def __init__(self, readings: SourceReadings, step: Step) -> None:
        self._readings = readings
        self._step = step
        graph = readings.observed.graph
        # A view reads nothing, and a transfer records its source's signal itself.
        is_exempt = step.tool == "transfer" or (isinstance(step, Node) and step.refresh is Refresh.LIVE)
        nodes = () if is_exempt else (graph.nodes[key] for key in sorted(graph.through_views(step.reads)))
        self._sources = [
            n
            for n in nodes
            if n.external and n.engine == step.engine and n.key not in readings.observed.estimated
            if adds_again(step) or readings.is_cheap(n)
        ]
        self._signals: dict[str, str | None] = {}
        self._look()

    @property
    def observed(self) -> Observation:
        """The run's observation, with the signals that this step found."""
        observed = self._readings.observed
        found = {key: now for key, now in self._signals.items() if now and now != observed.signals.get(key)}
        return replace(observed, signals={**observed.signals, **found}) if found else observed

    def before_statement(self, tokens: Sequence[Token]) -> None:
        """Looks if the statement names both an input and the table that is being built, or its staging."""
        if self._readings.note_writes(self._step.engine, tokens) or not self._sources:
            return
        relation = self._readings.run.names.relation
        names = {token.parts[-1].lower() for token in tokens if token.is_name}
        own = relation(self._step.id).name.lower()[:_KEPT_IN_STAGING_NAMES]
        if any(name.startswith(own) for name in names) and any(
            relation(key).name.lower() in names for key in self._step.reads
        ):
            self.before_reading()

    def before_reading(self) -> None:
        for source in self._sources if adds_again(self._step) else ():
            self._readings.lock_for_reading(source)  # so that the query does not wait after the look
        self._look()

    def after_reading(self) -> None:
        if not adds_again(self._step):
            self._look()

    def _look(self) -> None:
        for source in self._sources:
            if not adds_again(self._step) and self._readings.seems_unchanged(source):
                now = self._readings.observed.signals.get(source.key)
            else:
                now = self._readings.signal(source)
            # An append must not be repeated on a doubt, so it goes by the last look before it read.
            is_known = adds_again(self._step) or self._signals.get(source.key, now) == now
            self._signals[source.key] = now if is_known else _UNKNOWN
