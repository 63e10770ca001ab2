"""Reads `--select`, and a schedule's `select`."""

import re
from collections.abc import Iterable

from dagster import AssetSelection, Config, DagsterError

from pipelines.assets.specs import asset_spec
from pipelines.core.errors import UsageError, suggest
from pipelines.dagster_internals.definitions import subsettable_assets
from pipelines.sensors.run_requests import step_ids
from pipelines.workspace import Workspace


def resolve_selection(workspace: Workspace, texts: Iterable[str]) -> set[str]:
    """The keys that any of `texts` selects. One that selects nothing is a mistake."""
    keys: set[str] = set()
    for text in texts:
        if not (selected := _resolve(workspace, text.strip())):
            raise UsageError(
                f"'{text}' selects nothing.{_hint(workspace, text)} `pipelines ls` lists the assets."
            )
        keys |= selected
    return keys


def _resolve(workspace: Workspace, text: str) -> set[str]:
    graph = workspace.graph
    if text == "*":
        return set(graph.nodes)
    core = text.removeprefix("+").removesuffix("+")
    tagged = {
        key for key, node in graph.nodes.items() if core.startswith("tag:") and core[4:] in node.docs.tags
    }
    if found := {core} & graph.nodes.keys() or tagged:
        above = graph.upstream(found) if text.startswith("+") else found
        return above | (graph.downstream(found) if text.endswith("+") else found)
    if re.fullmatch(r"(tag:)?[\w/.-]+", core):
        return set()
    # Dagster's syntax wants `key:` before each key.
    spelt = re.sub(r'(?<![\w/:".*-])[\w.-]+(?:/[\w.-]+)+(?![\w/*"])', r'key:"\g<0>"', text)
    specs = [asset_spec(workspace.config, graph, node) for node in graph.nodes.values()]
    assets = subsettable_assets("selection", specs, [], Config, iter)  # Dagster selects only what can run
    try:
        return set(step_ids(graph, AssetSelection.from_string(spelt).resolve([assets]), ()))
    except (DagsterError, ValueError, NotImplementedError) as error:
        raise UsageError(f"'{text}' is not a selection: {error}. Write key, key+, +key or tag:x.") from None


def _hint(workspace: Workspace, text: str) -> str:
    nodes, word = workspace.graph.nodes, text.strip("+ ")
    if same_table := [key for key in nodes if key.endswith(f"/{word}")]:
        return f" Did you mean '{same_table[0]}'?"
    return suggest(word, [*nodes, *{f"tag:{tag}" for node in nodes.values() for tag in node.docs.tags}])
