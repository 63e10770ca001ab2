"""Where steps' records are stored: in the state schema of the engine that holds the data."""

import re
from collections.abc import Collection, Iterable, Mapping

from pipelines.core.engine import Claim, Engine
from pipelines.core.errors import EngineError
from pipelines.core.graph import Check, Node, Step, by_engine
from pipelines.core.naming import STATE_SCHEMA, Names
from pipelines.core.records import Record
from pipelines.core.workspace import WorkspaceView

ASSET_PREFIX = "asset:"
_MOST_IN_A_WRITE = 1000
_NOT_PERMITTED = re.compile(
    r"(permission|access)( was |[ _])?denied|insufficient[ _](privileges|permissions)"
    r"|(object|table) \S+ does not exist or not authorized",  # Snowflake, of a table that it has just listed
    re.IGNORECASE,
)

Parts = Mapping[Step, Mapping[str, str]]  # other records, by name, that a step's claim covers


class StepRecords:
    """Reads and writes the records named `asset:KEY` and `check:KEY:NAME`."""

    def __init__(
        self, workspace: WorkspaceView, names: Names, claims: Mapping[str, Claim] | None = None
    ) -> None:
        """`claims` are the run's, by engine. Once one is lost, nothing more is written there."""
        self._claims = claims or {}
        self._workspace = workspace
        self._names = names

    def read(self, steps: Iterable[Step]) -> dict[Step, Record]:
        """For a deferred asset, gives production's version alone, so that its readers follow it."""
        found: dict[Step, Record] = {}
        deferred = self._names.deferred
        for name, group in by_engine(s for s in steps if isinstance(s, Check) or not s.external).items():
            engine = self._workspace.engine(name)
            named = {_name(step): step for step in group if step.id not in deferred}
            schema = self._names.state_schema(name)
            if (bodies := read_if_permitted(engine, schema, named)) is None:
                raise EngineError(
                    f"Engine '{name}': permission denied for the tables in {schema}, which say what has been "
                    "built. Let this login read them."
                )
            found |= {named[each]: Record.decode(body) for each, body in bodies.items()}
            if theirs := [step for step in group if step.id in deferred and isinstance(step, Node)]:
                records = production_records(engine, theirs) or {}
                found |= {step: Record(record.version) for step, record in records.items()}
        return found

    def write(self, records: Mapping[Step, Record], parts: Parts | None = None) -> None:
        """Joins this thread's transaction, if it has one."""
        parts = parts or {}
        for name, steps in by_engine({*records, *parts}).items():
            engine = self._workspace.engine(name)
            bodies = [item for step in steps for item in parts.get(step, {}).items()]
            bodies += [(_name(step), records[step].encode()) for step in steps if step in records]
            size = _MOST_IN_A_WRITE if parts else len(bodies)
            with engine.transaction():
                if claim := self._claims.get(name):
                    claim.fence([step.id for step in steps])
                # Without transactions, a step's record is never in place before its parts are.
                for start in range(0, len(bodies), size):
                    engine.records.write(self._names.state_schema(name), dict(bodies[start : start + size]))


def production_records(engine: Engine, steps: Iterable[Step]) -> dict[Step, Record] | None:
    """None if this login may not read them."""
    named = {_name(step): step for step in steps}
    bodies = read_if_permitted(engine, STATE_SCHEMA, named)
    return None if bodies is None else {named[name]: Record.decode(body) for name, body in bodies.items()}


def read_if_permitted(engine: Engine, schema: str, names: Collection[str] | None) -> dict[str, str] | None:
    """The records in a state schema, or None if it is closed to this login."""
    try:
        return engine.records.read(schema, names)
    except EngineError as error:
        if _NOT_PERMITTED.search(str(error)):
            return None
        raise


def _name(step: Step) -> str:
    return (ASSET_PREFIX if isinstance(step, Node) else "check:") + step.id
