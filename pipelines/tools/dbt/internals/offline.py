"""Renders a node while its project is parsed, as a run would, but against an engine that has nothing."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

from dbt.clients.jinja import get_rendered
from dbt.context.providers import ModelContext, ParseDatabaseWrapper, RuntimeProvider

from pipelines.tools.dbt.internals.invocation import Invocation
from pipelines.tools.dbt.internals.tracing import Watched, note_clock, noting, rendering, tracing
from pipelines.tools.dbt.trace import Trace

_NEED_NO_CONNECTION = ("behavior", "convert_type", "quote", "quote_as_configured")


class _Adapter(ParseDatabaseWrapper):
    def __getattr__(self, name: str) -> Any:
        if name not in (*self._adapter._parse_replacements_, *_NEED_NO_CONNECTION):
            raise AttributeError(name)
        return noting(name, super().__getattr__(name))


class _Provider(RuntimeProvider):
    DatabaseWrapper = _Adapter  # type: ignore[assignment]


def render_offline(invocation: Invocation, manifest: Any, trace: Trace) -> None:
    """Jinja that needs a query's result fails here, and is then rendered as when dbt parses it."""
    original = manifest.flat_graph
    with invocation.active(), tracing(trace):
        for execute in (True, False):
            node, provider = deepcopy(manifest.nodes[trace.unique_id]), _Provider()
            provider.execute, manifest.flat_graph = execute, Watched(original)
            with suppress(Exception), rendering(trace, node):
                context = ModelContext(node, invocation.config, manifest, provider, None).to_dict()
                sql = get_rendered(node.raw_code, context, node)
                note_clock(trace, node, sql)
                trace.compiled(sql)
                break
    manifest.flat_graph = original
