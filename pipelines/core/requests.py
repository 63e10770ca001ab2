"""What a run is asked to do."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from pipelines.core.errors import UsageError
from pipelines.core.graph import Check, CheckKind, Graph, Node, Step
from pipelines.core.windows import Span, now

_WITH_A_BUILD = (CheckKind.DATA, CheckKind.UNIT)


@dataclass(frozen=True)
class Request:
    """A selection of steps. It holds only their names, so it can pass between processes."""

    assets: frozenset[str] = frozenset()  # keys
    checks: frozenset[str] = frozenset()  # ids
    only_outdated: bool = False
    full_refresh: bool = False
    with_prerequisites: bool = False  # also what comes before the selection and is missing, failed or edited
    excluded: frozenset[str] = frozenset()  # ids of checks that are not to run, even to guard a build
    # The rest are ids, for a request that is one part of a Dagster run, or a retry of one.
    stopped: frozenset[str] = frozenset()  # assets that the run failed to build before this part
    elsewhere: frozenset[str] = frozenset()  # checks that another part runs, once it has built their tables
    done: frozenset[str] = frozenset()  # steps that succeeded in an earlier attempt
    quick: bool = False  # large tables get a quick look in place of a scan
    span: Span | None = None  # a backfill's range; steps with no windows then run only if out of date

    @property
    def ids(self) -> frozenset[str]:
        return self.assets | self.checks

    def without(self, ids: frozenset[str]) -> "Request":
        return replace(self, assets=self.assets - ids, checks=self.checks - ids)


@dataclass(frozen=True)
class Forecast:
    """What the worker saw as it planned a request. It spares the run the look that comes before its claim."""

    steps: frozenset[str]  # the ids of those that may run
    signals: Mapping[str, str]  # those that are slow to read, by asset key
    versions: Mapping[str, str]  # of the steps' records, by id
    seen_at: float  # Unix time


@dataclass(frozen=True)
class Selection:
    """What `--select` and `--exclude` came to."""

    keys: frozenset[str]
    checks: frozenset[str]
    excluded: frozenset[str] = frozenset()  # as in `Request`

    def narrow(self, request: Request) -> Request:
        """The selected part of a request for the whole graph."""
        assets, checks = request.assets & self.keys, request.checks & self.checks
        return replace(request, assets=assets, checks=checks, excluded=self.excluded)


def _checks(graph: Graph, keys: Collection[str], kinds: Collection[CheckKind]) -> frozenset[str]:
    return frozenset(check.id for key in keys for check in graph.checks_on[key] if check.kind in kinds)


def build_request(
    graph: Graph, keys: Collection[str] | None = None, *, full_refresh: bool = False
) -> Request:
    """Builds `keys`, or everything, and runs their checks."""
    keys = graph.nodes if keys is None else keys
    assets = frozenset(key for key in keys if not graph.nodes[key].external)
    return Request(assets, _checks(graph, keys, _WITH_A_BUILD), full_refresh=full_refresh)


def backfill_request(graph: Graph, request: Request, span: Span | None) -> Request:
    """`request`, for a range if there is one. Raises UsageError unless some selected window is in it."""
    if not span:
        return request
    if request.full_refresh:
        raise UsageError(
            "A full refresh of a range would drop every window outside it. Leave out --full-refresh, "
            "or the range."
        )
    nodes = [graph.nodes[key] for key in sorted(request.assets)]
    windowed = {node.key: node.windows for node in nodes if node.windows}
    if not windowed:
        which = f"{nodes[0].key} has no" if len(nodes) == 1 else "No selected model has"
        raise UsageError(
            f"{which} time windows, so --from and --to do not apply. Select a dbt microbatch model or an "
            "incremental with a window, or leave out the range."
        )
    if not any(windowing.within(span, now()) for windowing in windowed.values()):
        key, windowing = next(iter(windowed.items()))
        raise UsageError(
            f"No window is in that range. Those of {key} run from {windowing.begin:%Y-%m-%d %H:%M} "
            f"to {windowing.end or 'the present'}."
        )
    return replace(request, span=span, only_outdated=False)


def sync_request(graph: Graph, keys: Collection[str] | None = None) -> Request:
    return replace(build_request(graph, keys), only_outdated=True)


def stream_request(graph: Graph, *keys: str) -> Request:
    """Brings up to date what descends from a stream, and every check that reads any of it."""
    below = graph.downstream(keys)
    request = sync_request(graph, below)
    readers = {
        c.id for c in graph.checks.values() if c.kind is CheckKind.DATA and not below.isdisjoint(c.reads)
    }
    return replace(request, checks=request.checks | readers, with_prerequisites=True)


def steps_request(steps: Collection[Step]) -> Request:
    """Asks for those of a plan's steps that are still out of date when the run starts."""
    assets = frozenset(step.id for step in steps if isinstance(step, Node))
    checks = frozenset(step.id for step in steps if isinstance(step, Check))
    return Request(assets, checks, only_outdated=True)


def drift_request(graph: Graph, keys: Collection[str]) -> Request:
    return Request(checks=_checks(graph, keys, [CheckKind.DRIFT]))


def check_request(graph: Graph, keys: Collection[str] | None = None) -> Request:
    kinds = (*_WITH_A_BUILD, CheckKind.FRESHNESS)
    checks = graph.steps(_checks(graph, graph.nodes if keys is None else keys, kinds))
    # A Python check that is a part of its asset's function cannot run without a build.
    return Request(checks=frozenset(c.id for c in checks if graph.nodes.keys().isdisjoint(c.runs_with)))
