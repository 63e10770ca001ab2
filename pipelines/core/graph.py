"""The one graph that every project, stream and transfer becomes part of."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any, NamedTuple, TypeVar

from pipelines.core.errors import UsageError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.implicit import Input
from pipelines.core.windows import Windowing

PYTHON = "python"  # the tool of a team's own assets and checks, which Dagster runs and the executor does not


class Relation(NamedTuple):
    """A table's name within an engine. `database` is None for the engine's default."""

    schema: str
    name: str
    database: str | None = None

    def __str__(self) -> str:
        return ".".join(filter(None, (self.database, self.schema, self.name)))


def make_key(engine: str, relation: Relation) -> str:
    parts = [part for part in (engine, relation.database, relation.schema, relation.name) if part]
    # A slash inside a name must not read as another part of the key.
    return "/".join(part.replace("/", "%2F") for part in parts)


def split_key(key: str) -> tuple[str, Relation]:
    parts = [part.replace("%2F", "/") for part in key.split("/")]
    if len(parts) not in (3, 4) or not all(parts):
        raise UsageError(f"'{key}' is not an asset key. Write it as engine/schema/table.")
    return parts[0], Relation(parts[-2], parts[-1], parts[1] if len(parts) == 4 else None)


class Refresh(StrEnum):
    """How new data reaches an asset."""

    EXTERNAL = "external"  # something else writes it
    STORED = "stored"  # by building it again
    LIVE = "live"  # by itself, as in a view; it is built only when missing or its code changed


class Column(NamedTuple):
    """A column as a project documents it."""

    name: str
    description: str = ""
    type: str = ""


class Docs(NamedTuple):
    """What people read about an asset or a check. Changing it rebuilds nothing."""

    description: str = ""
    tags: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()
    group: str | None = None
    owners: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Definition:
    """What assets and checks have in common. Within one graph, each is one object."""

    tool: str | None = None  # dbt, dataform, transfer or python
    project: str | None = None
    native_id: str = ""  # the tool's own name for it
    gates: tuple[str, ...] = ()  # ids of the checks that must pass first
    code_hash: str = ""  # of all the code that decides its result
    production_hash: str = ""  # `code_hash` as production would compute it, if it reads the target's name
    docs: Docs = field(default_factory=Docs)
    state_engine: str = ""  # the engine that keeps its record, if its key names no table
    runs_with: tuple[str, ...] = ()  # ids of the steps that one function runs together with it
    implicit: tuple[Input, ...] = ()  # the implicit inputs that can be told without running it
    also_writes: tuple[str, ...] = ()  # keys of the other tables that its hooks or operations may write


@dataclass(frozen=True, eq=False)
class Node(Definition):
    """An asset: a table or view, or something else that a project builds or reads."""

    key: str
    kind: str  # the tool's word for it: source, table, view, incremental, seed, transfer, ...
    refresh: Refresh
    file: str  # where users define it, relative to pipelines.toml
    deps: tuple[str, ...] = ()  # keys of the assets that it reads
    undeclared: tuple[str, ...] = ()  # those of `deps` that only its SQL names
    own_sources: tuple[str, ...] = ()  # those that it reads as sources, although its project builds them
    reads_previous: tuple[str, ...] = ()  # assets that it reads as an earlier run left them; not in `deps`
    sql: str = ""
    unique_key: tuple[str, ...] = ()  # the columns that an incremental merges on
    unquoted: tuple[str, ...] = ()  # which of "schema" and "name" its tool writes without quotes
    has_table: bool = True  # False for operations without output, notebooks and sinks
    self_changing: bool = False  # we build it, but rows also arrive from outside
    fixes_columns: bool = False  # a view that keeps the columns that its `*` meant when it was built
    translated: bool = False  # a view that fixes its columns only since its SQL has been translated
    has_foreign_keys: bool = False  # its contract or its hooks give it some
    windows: Windowing | None = None  # if it is built one window of time after another
    publish: str | None = None  # "checked" or "always", if the model itself says
    checked: bool = False  # a rebuild becomes visible only once its checks have passed
    keeps_name: bool = False  # its code knows nothing of branches, so it has production's name on each
    dagster_key: tuple[str, ...] = ()  # if Dagster is to know it by something other than `key`
    dagster_fields: Mapping[str, Any] = field(default_factory=dict)  # of its AssetSpec, as the team sets them
    clock_interval: float | None = None  # in seconds, if the model itself says
    comments_hash: str = ""  # of the descriptions that are stored with its table, if any are
    commented: tuple[str, ...] = ()  # the columns that get one, with "" for the table
    dagster_problem: str = ""  # why its project's settings for Dagster cannot be honoured

    @property
    def id(self) -> str:
        return self.key

    @property
    def reads(self) -> tuple[str, ...]:
        return self.deps

    @cached_property
    def engine(self) -> str:
        return self.state_engine or split_key(self.key)[0]

    @cached_property
    def relation(self) -> Relation:
        """Its production name. `Names` gives the name to use in SQL."""
        return Relation("", self.key) if self.state_engine else split_key(self.key)[1]

    @property
    def external(self) -> bool:
        return self.refresh is Refresh.EXTERNAL

    @property
    def declared(self) -> tuple[str, ...]:
        return tuple(dep for dep in self.deps if dep not in self.undeclared) if self.undeclared else self.deps

    @property
    def incremental(self) -> bool:
        return self.kind == "incremental"

    @property
    def in_batches(self) -> bool:
        """Whether even a full refresh writes in parts, so that a failed one may leave some rows."""
        return bool(self.windows and self.windows.is_microbatch)

    @property
    def keeps_history(self) -> bool:
        """Whether a build adds to the rows that its table has."""
        return self.has_table and self.kind in ("incremental", "snapshot")

    @property
    def appends(self) -> bool:
        """Whether building it twice from the same data may double its rows."""
        return self.incremental and not self.unique_key and not self.windows

    @property
    def watched(self) -> bool:
        """Whether only the engine can tell that its data changed."""
        return self.external or self.self_changing


class CheckKind(StrEnum):
    """When a check runs."""

    DATA = "data"  # whenever something that it reads has changed
    UNIT = "unit"  # on fixed inputs, when its code or its asset's code has changed
    FRESHNESS = "freshness"  # on request
    DRIFT = "drift"  # on a schedule that asks for it


def check_id(asset: str, name: str) -> str:
    return f"{asset}:{name}"


@dataclass(frozen=True, eq=False)
class Check(Definition):
    """A dbt test, a Dataform assertion or unit test, or a check that pipelines.toml asks for."""

    asset: str  # the key of the asset that it is shown on
    name: str  # letters, digits and underscores; unique for its asset
    file: str
    kind: CheckKind = CheckKind.DATA
    reads: tuple[str, ...] = ()  # keys of the assets that must be built before it runs
    sql: str = ""  # as the project has it, for people to read
    joins: tuple[str, ...] = ()  # for a test of a foreign key: the child's key and column, then the parent's
    warn_only: bool = False
    writes: bool = False  # it keeps tables of its own, which a rejected build's rollback would take from it
    blocking: bool = False  # a failure holds back the assets that descend from every table it reads

    @cached_property
    def id(self) -> str:
        return check_id(self.asset, self.name)

    @cached_property
    def engine(self) -> str:
        return self.state_engine or split_key(self.asset)[0]


# One unit of a run's work: building an asset, or running a check.
Step = Node | Check
AStep = TypeVar("AStep", bound=Step)


def adds_again(step: Step) -> bool:
    """Whether running a step twice on the same data may double its rows."""
    return isinstance(step, Node) and (step.kind == "operation" or step.appends)


def asset_of(step: Step) -> str:
    """The key of the asset that a step builds or checks."""
    return step.key if isinstance(step, Node) else step.asset


@dataclass(frozen=True)
class Freshness:
    """A promise that a table's newest row is no older than this many seconds."""

    error_after: float | None = None
    warn_after: float | None = None
    loaded_at: str | None = None  # SQL for a row's load time
    filter: str | None = None
    query: tuple[str, ...] = ()  # SQL for the newest load time, split wherever it names the table
    problem: str | None = None  # why the project's query could not be rendered
    translated: bool = False  # its SQL is BigQuery's, and the engine's is not


@dataclass(frozen=True)
class Fragment:
    """What one project adds to the graph. Its sources and declarations are EXTERNAL nodes."""

    nodes: tuple[Node, ...]
    checks: tuple[Check, ...] = ()
    freshness: Mapping[str, Freshness] = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    """The assets and checks of every project, stream and transfer."""

    nodes: Mapping[str, Node]  # by key; parents come before their children
    checks: Mapping[str, Check]  # by id
    freshness: Mapping[str, Freshness]  # by key

    @cached_property
    def children(self) -> Mapping[str, list[str]]:
        children: dict[str, list[str]] = {key: [] for key in self.nodes}
        for node in self.nodes.values():
            for dep in node.deps:
                children[dep].append(node.key)
        return children

    @cached_property
    def has_undeclared(self) -> bool:
        return any(node.undeclared for node in self.nodes.values())

    @cached_property
    def by_table_name(self) -> Mapping[tuple[str, str], list[Node]]:
        """By engine, and the last part of the name in lower case."""
        found: dict[tuple[str, str], list[Node]] = {}
        for node in self.nodes.values():
            found.setdefault((node.engine, node.relation.name.lower()), []).append(node)
        return found

    @cached_property
    def checks_on(self) -> Mapping[str, list[Check]]:
        checks: dict[str, list[Check]] = {key: [] for key in self.nodes}
        for check in self.checks.values():
            checks[check.asset].append(check)
        return checks

    @cached_property
    def publish_checks(self) -> Mapping[Node, list[Check]]:
        """For each `checked` asset, the error-level checks that a new version should pass to be published.

        A check of several tables is shown on one of them, and counts for those that descend from it too.
        """
        found: dict[Node, list[Check]] = {}
        for check in self.in_order(self.checks.values()):
            can_judge = check.kind is CheckKind.DATA and not check.warn_only and check.tool != PYTHON
            for key in check.reads if can_judge and not check.writes else ():
                if self.nodes[key].checked and (key == check.asset or check.asset in self.upstream([key])):
                    found.setdefault(self.nodes[key], []).append(check)
        return found

    @cached_property
    def source_checks(self) -> Mapping[Node, list[Check]]:
        """For each transfer, the gates that judge its source or, if that is a view, the tables under it."""
        found = {}
        for node in (node for node in self.nodes.values() if node.tool == "transfer"):
            tables = self.through_views(node.deps)
            gated = [node, *(view for key in tables if (view := self.nodes[key]).refresh is Refresh.LIVE)]
            gates = self.in_order({self.checks[gate] for each in gated for gate in each.gates})
            gates = [gate for gate in gates if gate.tool != PYTHON]
            found[node] = [gate for gate in gates if gate.kind is CheckKind.DATA and gate.asset in tables]
        return found

    @cached_property
    def needs(self) -> Mapping[Step, tuple[Step, ...]]:
        """For each step, the steps that come directly before it."""
        steps: list[Step] = [*self.nodes.values(), *self.checks.values()]
        return {
            step: (*(self.nodes[key] for key in step.reads), *(self.checks[gate] for gate in step.gates))
            for step in steps
        }

    @cached_property
    def position(self) -> Mapping[Step, int]:
        """Each step's position in an order that respects `needs`. Raises CycleError if there is none."""
        return {step: number for number, step in enumerate(TopologicalSorter(self.needs).static_order())}

    @cached_property
    def stages(self) -> Mapping[Step, int]:
        """How many times the way to each step leaves the executor's steps for a team's Python."""
        stages: dict[Step, int] = {}
        is_after_executor: dict[Step, bool] = {}
        for step in self.position:
            needs, is_python = self.needs[step], step.tool == PYTHON
            stages[step] = max((stages[n] + (is_python and is_after_executor[n]) for n in needs), default=0)
            is_after_executor[step] = not is_python and (isinstance(step, Check) or not step.external)
        return stages

    @cached_property
    def by_dagster_key(self) -> Mapping[tuple[str, ...], list[str]]:
        """The keys of the nodes that each of Dagster's assets stands for. Several sources may share one."""
        found: dict[tuple[str, ...], list[str]] = {}
        for key, node in self.nodes.items():
            found.setdefault(node.dagster_key or tuple(key.split("/")), []).append(key)
        return found

    @cached_property
    def lineage_hashes(self) -> Mapping[str, str]:
        """For each asset, a hash of its code and that of all its ancestors."""
        hashes: dict[str, str] = {}
        for key, node in self.nodes.items():
            hashes[key] = fingerprint(node.code_hash, [hashes[dep] for dep in sorted(node.declared)])
        return hashes

    @cached_property
    def hash(self) -> str:
        """Differs between two graphs that could be planned differently."""
        return fingerprint({step.id: (step.code_hash, step.reads, step.gates) for step in self.needs})

    def source_code(self, step: Step) -> str:
        """A hash of where the files are that `step` reads as sources. Empty if it reads none."""
        sources = (self.nodes[key] for key in sorted(step.reads))
        hashes = [node.code_hash for node in sources if node.external and node.code_hash]
        return fingerprint(hashes) if hashes else ""

    def steps(self, ids: Iterable[str]) -> frozenset[Step]:
        """The steps with these asset keys and check ids, which may have come from an older graph."""
        try:
            return frozenset(self.nodes.get(each) or self.checks[each] for each in ids)
        except KeyError as gone:
            raise UsageError(
                f"{gone.args[0]} is no longer in its project. Reload the code location."
            ) from None

    def in_order(self, steps: Iterable[AStep]) -> list[AStep]:
        return sorted(steps, key=self.position.__getitem__)

    def with_needs(self, steps: Iterable[Step]) -> list[Step]:
        """`steps` and all that comes before them, in order."""
        return self.in_order(reachable(steps, self.needs.__getitem__))

    def through_views(self, keys: Iterable[str], *, declared_only: bool = False) -> set[str]:
        """`keys`, and for each view among them, all that its rows come from."""

        def under(key: str) -> tuple[str, ...]:
            node = self.nodes[key]
            return () if node.refresh is not Refresh.LIVE else node.declared if declared_only else node.deps

        return reachable(keys, under)

    def views_of(self, key: str) -> list[str]:
        """The views that read `key` directly."""
        return [child for child in self.children[key] if self.nodes[child].refresh is Refresh.LIVE]

    def downstream(self, keys: Iterable[str]) -> set[str]:
        """`keys` and all that descends from them."""
        return reachable(keys, self.children.__getitem__)

    def upstream(self, keys: Iterable[str]) -> set[str]:
        """`keys` and all that they descend from."""
        return reachable(keys, lambda key: self.nodes[key].deps)


def by_engine(steps: Iterable[Step]) -> dict[str, list[Step]]:
    """Steps grouped by their engine, in the order of the engines' names."""
    grouped: dict[str, list[Step]] = {}
    for step in steps:
        grouped.setdefault(step.engine, []).append(step)
    return dict(sorted(grouped.items()))


Id = TypeVar("Id")


def reachable(start: Iterable[Id], neighbours: Callable[[Id], Iterable[Id]]) -> set[Id]:
    """`start`, and all that can be reached from it."""
    seen = set(start)
    frontier = list(seen)
    while frontier:
        for neighbour in neighbours(frontier.pop()):
            if neighbour not in seen:
                seen.add(neighbour)
                frontier.append(neighbour)
    return seen
