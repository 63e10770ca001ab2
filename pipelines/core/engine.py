"""What an engine provides: statements and a catalog, and its records, claims and signals."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from pipelines.core.errors import EngineError, UsageError
from pipelines.core.footprint import Footprint
from pipelines.core.graph import Relation
from pipelines.core.hints import Hint, Sums
from pipelines.core.record_table import RecordTable
from pipelines.core.settings import Capabilities, EngineSettings
from pipelines.core.windows import Listed, Slice, SliceQuery

if TYPE_CHECKING:
    from pipelines.sql.inspector import Inspector

Row = dict[str, Any]
Parameters = Mapping[str, Any] | None
Stats = dict[str, int | float | str]  # shown as asset metadata, such as rows_affected or bytes_billed
Settings = TypeVar("Settings", bound=EngineSettings, covariant=True)
_EXTENSION = "+2:"


def distinct_names(names: Sequence[str]) -> list[str]:
    """A result's column names as keys of a Row: a second `id` becomes `id_1`, so that it is not lost."""
    distinct: list[str] = []
    for name in names:
        numbered = (other for number in count(1) if (other := f"{name}_{number}") not in names)
        distinct.append(next(other for other in chain([name], numbered) if other not in distinct))
    return distinct


class Claim(Protocol):
    """The right to write some tables. It ends by itself if its holder dies."""

    def verify(self) -> None:
        """Raises EngineError if the claim has been lost."""

    def fence(self, names: Collection[str]) -> None:
        """Like `verify`, within the transaction that writes the records of `names`.

        On an engine with transactions, whoever claims those names next must see all that it commits.
        """

    def release(self) -> None:
        """Gives the claim up. It does not raise."""


class Claims(Protocol):
    """Lets one run at a time write a table. It is `engine.claims`."""

    def take(self, schema: str, names: Collection[str]) -> Claim | None:
        """Claims all of `names` within a state schema, or returns None if someone holds any of them."""


def extend_signal(earlier: str, more: str) -> str:
    """A signal that sees more than release 0.1.0's did, and from which that one can be recovered."""
    return f"{earlier}{_EXTENSION}{more}"


def earlier_signal(signal: str) -> str:
    """What release 0.1.0 would have read in place of `signal`."""
    return signal.partition(_EXTENSION)[0]


class Signals(ABC):
    """Detects that data has changed. It is `engine.signals`.

    A signal is a text that is compared with an earlier one. Signals are stored, so a change in how one is
    computed rebuilds all that reads the table, unless it only adds to the old one (see `extend_signal`).
    """

    is_extended = False  # its signals add to those that release 0.1.0 stored
    knows_outside_writes = False  # `reread` scans nothing unless someone else has written

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine

    @abstractmethod
    def read(self, relation: Relation, *, subscription: str | None = None) -> str:
        """A signal that differs after any insert, update, delete, truncate or change of columns.

        Every process gets the same signal for the same unchanged table. The table must exist.
        `subscription` is the stream's key of that name, which an engine may ignore.
        """

    def reread(self, relation: Relation) -> str:
        """Like `read`, but may repeat its last answer if no one but this engine object has written since."""
        return self.read(relation)

    def lock_for_reading(self, relation: Relation) -> None:
        """Waits now for any lock that this transaction's query of `relation` would wait for."""
        return

    def read_files(self, sql: str, folder: Path) -> str:
        """Like `read`, for a query of files whose paths are relative to `folder`."""
        raise EngineError(f"Engine '{self.engine.name}' cannot read local files.")

    def read_for_append(self, relation: Relation) -> str:
        """A token that differs once rows have been appended, and should differ for nothing else."""
        return self.read(relation)

    def stamp(self) -> Hashable | None:
        """A value that costs no query and differs after any write to the engine, or None if there is none.

        While it stays the same, no table's signal needs to be read again.
        """
        return None

    # An engine that has the following keeps a large table's cost in proportion to its changes.

    def commits(self) -> Hashable | None:
        """Like `stamp`, but may cost a query, and need not differ when only a view's rows do."""
        return self.stamp()

    def hints(self, cursors: Mapping[Relation, str | None]) -> dict[Relation, Hint]:
        """A quick look at those of some tables that are large. Each exists, and may have a cursor column."""
        return {}

    def sweep(self, cursors: Mapping[Relation, str | None]) -> dict[Relation, Hint]:
        """Like `hints`, for small tables too, in one round trip. It leaves out views and missing tables."""
        return {}

    def layout(self, relation: Relation) -> str | None:
        """A token from how a table is stored, which needs no scan and should differ after any write to it."""
        return None

    def sums(self, relation: Relation, where: str) -> Sums | None:
        """The part of a signal that comes from the rows that meet a condition. It calls the table `t`."""
        return None

    # An engine that has the following rebuilds only the time windows that a change touches.

    has_slices = False

    def unix_time(self, time: str) -> str:
        """SQL for a date or time in seconds since 1970. One with no time zone is taken as UTC."""
        raise NotImplementedError

    def is_instant(self, kind: str) -> bool:
        """Whether a type, in lower case, holds moments rather than local times."""
        return "with time zone" in kind or kind.startswith("timestamptz")

    def microbatch_instant(self, time: str) -> str | None:
        """SQL for a time as dbt's microbatch filter reads it, if it takes the session's zone for that."""
        return None

    def row_checksum(self, columns: Mapping[str, str]) -> str:
        """SQL for a whole number that depends on these columns' values alone, and that can be summed."""
        raise NotImplementedError

    def columns_of(self, source: Relation | str) -> dict[str, str]:
        """Of a table, or of a query of files."""
        return self.engine.columns(source) if isinstance(source, Relation) else {}

    def can_slice(self, source: Relation | str, time: str, columns: Mapping[str, str]) -> bool:
        """False if the engine would refuse to scan it. It is then taken to have no time column."""
        return True

    def listed_slices(self, relation: Relation, query: SliceQuery) -> Listed | None:
        """All of a table's slices, of any length, if the engine can give them without a scan."""
        return None

    def slices(self, source: Relation | str, query: SliceQuery) -> list[Slice]:
        """A signal for each stretch of time in which a table, or a query of files, has rows."""
        rows = self.engine.render(source) if isinstance(source, Relation) else f"({source})"
        checksum = self.row_checksum(query.columns) if query.columns else "0"
        found = self.engine.query(
            f"SELECT slot, count(*) AS n, sum(h) AS total FROM (SELECT floor({self.unix_time(query.time)} / "
            f"{query.seconds}) AS slot, {checksum} AS h FROM {rows} AS t WHERE {query.where}) AS hashed "
            "GROUP BY slot"
        )
        return [
            Slice(None if slot is None else int(slot) * query.seconds, query.seconds, int(n), int(total))
            for slot, n, total in (row.values() for row in found)
        ]


class Engine(ABC, Generic[Settings]):
    """Runs statements on one configured database, and reads its catalog.

    Constructing an engine contacts nothing. Its methods may be called from any thread, and raise
    EngineError or UnreachableError, never a driver's exception. A subclass's constructor sets `claims`
    and `signals`, and replaces `records` if plain SQL will not do.
    """

    claims: Claims
    signals: Signals
    text_type = "VARCHAR"
    # Set if statements write files on this machine. It has a folder for each branch, named after the
    # branch's state schema, which `drop_schema` removes with that schema.
    files_folder: Path | None = None

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.settings = settings
        self.records = RecordTable(self)
        # The workspace sets this. It gives the production name of each of the graph's tables on this engine,
        # and whether the graph builds it.
        self.graph_tables: Callable[[], Iterable[tuple[Relation, bool]]] = tuple

    @property
    def capabilities(self) -> Capabilities:
        return self.settings.capabilities

    # Statements

    @abstractmethod
    def query(self, sql: str, parameters: Parameters = None) -> list[Row]:
        """Runs any statement. One that returns no rows gives an empty list."""

    @abstractmethod
    def execute(self, sql: str, parameters: Parameters = None, *, job_key: str | None = None) -> Stats:
        """Runs statements, and returns once their writes are visible.

        Where the engine has jobs, a second call with the same `job_key` joins the first one's job.
        """

    def session(self) -> AbstractContextManager[object]:
        """Gives this thread one connection until the block ends. Blocks may nest."""
        return nullcontext()

    def reading_files(self, sql: str, folder: Path) -> AbstractContextManager[object]:
        """A session that can run a source's query of files, whose paths are relative to `folder`."""
        return self.session()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commits this thread's statements together, where the engine can. Nested blocks join the outer."""
        with self.session():
            yield

    def footprint(self) -> Footprint:
        """What any work on this engine keeps from other work in the same run."""
        if not self.capabilities.shared:  # two engines may name one file
            return Footprint(frozenset([(self.settings.type, self.settings.default_database)]))
        return Footprint(frozenset([self] * (self.settings.threads == 1)))

    def keep_warm(self, *, only_watches: bool) -> None:
        """Says that a lasting process uses it often, so memory is well spent on connecting quickly.

        If it `only_watches`, it is given queries and our own statements, and no project's.
        """

    def hold(self) -> AbstractContextManager[object]:
        """Announces a series of sessions, so an engine that is slow to open can stay open between them."""
        return nullcontext()

    def deferred_maintenance(self) -> AbstractContextManager[object]:
        """Surrounds a run, so that maintenance such as a checkpoint is done once, not after each write."""
        return nullcontext()

    def note_build(self, relation: Relation) -> str:
        """A text to store before a build, for `settle_build`. Empty if the engine has no use for one."""
        return ""

    def settle_build(self, relation: Relation, note: str) -> bool:
        """Waits for what an unfinished build left running. Returns False if its write surely did not land."""
        return True

    def cancel(self) -> None:
        """Stops the statements that other threads are running."""

    def close(self) -> None:
        """Drops idle connections. The engine reconnects when it is next used."""

    def inspector(self) -> "type[Inspector] | None":
        """Tells a branch's guard what statements write. Without one, the guard goes by their text alone."""
        return None

    def server_version(self) -> str | None:
        """The server's own account of its version, or None for a service that has none."""
        return None

    def today(self) -> str:
        """The date in the time zone that the engine's queries use."""
        return str(self.query("SELECT CAST(CURRENT_TIMESTAMP AS DATE) AS today")[0]["today"])

    # SQL text

    def quote(self, identifier: str) -> str:
        """One part of a name, as SQL."""
        return '"' + identifier.replace('"', '""') + '"'

    def literal(self, text: str) -> str:
        """A text value, as SQL."""
        return "'" + text.replace("'", "''") + "'"

    def render(self, relation: Relation) -> str:
        """A table's whole name, as SQL."""
        return ".".join(
            self.quote(part) for part in (relation.database, relation.schema, relation.name) if part
        )

    # Catalog

    def kinds(self, relations: Collection[Relation]) -> dict[Relation, str]:
        """Those of `relations` that exist, each as "table", "view", "materialized_view" or the like."""
        listed = {place: self.tables(*place) for place in {(r.schema, r.database) for r in relations}}
        return {r: kind for r in relations if (kind := listed[r.schema, r.database].get(r.name))}

    def kind(self, relation: Relation) -> str | None:
        return self.kinds([relation]).get(relation)

    @abstractmethod
    def columns(self, relation: Relation) -> dict[str, str]:
        """Column names, in order, with their types in the engine's own SQL."""

    @abstractmethod
    def schemas(self, database: str | None = None) -> set[str]:
        """The names of all schemas."""

    @abstractmethod
    def tables(self, schema: str, database: str | None = None) -> dict[str, str]:
        """The kind of each table and view in a schema, by name; empty if there is no such schema."""

    def comment(self, relation: Relation) -> str | None:
        """A table's comment. Only an engine that is not `shared` is asked."""
        return None

    def view_sql(self, relation: Relation) -> str | None:
        """A plain view's query or CREATE statement as the engine has it, if the engine tells."""
        return None

    def shards(self, relation: Relation) -> list[Relation]:
        """The tables that a name such as events_* stands for, by name. Empty for any other name."""
        prefix = relation.name.removesuffix("*")
        names = self.tables(relation.schema, relation.database) if prefix != relation.name else ()
        return [relation._replace(name=name) for name in sorted(names) if name.startswith(prefix)]

    def create_schema(self, schema: str, database: str | None = None) -> None:
        self.execute(f"CREATE SCHEMA IF NOT EXISTS {self.render(Relation(schema, '', database))}")

    def check_droppable(self, schemas: Collection[str]) -> None:
        """Raises UsageError if dropping all of `schemas` would also drop anything outside them."""
        if outside := self._dependants_outside(schemas):
            raise UsageError(
                f"Dropping {', '.join(sorted(schemas))} on engine '{self.name}' would also drop "
                f"{', '.join(outside)}. Drop those first."
            )

    def _dependants_outside(self, schemas: Collection[str]) -> list[str]:
        """The names of the objects in other schemas that would be dropped along with `schemas`."""
        return []

    def drop_schema(self, schema: str, database: str | None = None) -> None:
        self.execute(f"DROP SCHEMA IF EXISTS {self.render(Relation(schema, '', database))} CASCADE")

    def drop(self, relation: Relation) -> None:
        """Drops a table or view if it exists, and nothing that depends on it."""
        if kind := self.kind(relation):
            self.execute(f"DROP {kind.replace('_', ' ').upper()} IF EXISTS {self.render(relation)}")

    def clone(self, source: Relation, copy: Relation) -> None:
        """Makes or replaces `copy` with the rows of `source`, sharing their storage where the engine can."""
        self.drop(copy)
        self.execute(f"CREATE TABLE {self.render(copy)} AS SELECT * FROM {self.render(source)}")

    def row_count(self, relation: Relation) -> int | None:
        """A table's size, or None where counting is not worth its cost."""
        return self.query(f"SELECT count(*) AS n FROM {self.render(relation)}")[0]["n"]

    def row_count_to_report(self, relation: Relation, *, is_new: bool) -> int | None:
        """None if counting would add much to a build's time. A table that `is_new` was just written whole."""
        return self.row_count(relation)

    def index(self, relation: Relation, key: Sequence[str]) -> None:
        """Indexes a table of ours by the key that it is merged on, if that helps and it has no such index."""

    def estimate_bytes(self, sql: str) -> int | None:
        """What a query would be billed for, where the engine can say without running it."""
        return None
