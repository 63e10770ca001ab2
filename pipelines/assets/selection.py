"""Reads `--select` and `--exclude`, and a schedule's `select`.

Keys, tags and Dagster's syntax select assets, with the checks that are shown on them. Any other text goes to
dbt's own code. dbt and Dagster are slow to import, so each is imported only for a text that needs it.
"""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pipelines.config.variables import variable_that_sets
from pipelines.core.errors import UsageError, suggest
from pipelines.core.graph import PYTHON, Step
from pipelines.core.requests import Selection
from pipelines.workspace import Workspace

if TYPE_CHECKING:
    from pipelines.tools.dbt.internals.selectors import Selector

_DAGSTER_SYNTAX = re.compile(
    r"""["()]|(?i:\s(and|or)\s|^not\s)|^[\d+]*(key|key_substring|kind|owner|is|code_location):"""
)
_TAG_OR_GROUP = re.compile(r"(?P<up>\d*\+)?(?P<method>tag|group):(?P<value>[\w./=-]+)(?P<down>\+\d*)?")
_MAY_MATCH_NOTHING = re.compile(r"\b(state|result|source_status|selector):")


def resolve_selection(
    workspace: Workspace, select: Sequence[str], exclude: Sequence[str] = (), state: Path | None = None
) -> Selection:
    """What any of `select` selects, or else everything, less what any of `exclude` does."""
    reader = _Reader(workspace, state)
    return reader.selection(reader.included(select), reader.excluded(exclude))


def command_selection(
    workspace: Workspace, select: Sequence[str], exclude: Sequence[str], state: Path | None
) -> Selection:
    """Like `resolve_selection`, with the default selectors and the variables that `dbt build` heeds."""
    reader = _Reader(workspace, state)
    left_out = reader.excluded(exclude) if select or exclude else reader.left_out_by_default()
    return reader.selection(reader.included(select), left_out | _of_other_types(workspace.graph.needs))


def _of_other_types(steps: Iterable[Step]) -> set[str]:
    """The dbt nodes that DBT_RESOURCE_TYPES and DBT_EXCLUDE_RESOURCE_TYPES leave out."""
    wanted, unwanted = (
        set(os.environ.get(variable_that_sets(flag) or "", "").lower().split())
        for flag in ("RESOURCE_TYPES", "EXCLUDE_RESOURCE_TYPES")
    )
    types = {step.id: step.native_id.split(".")[0] for step in steps if step.tool == "dbt"}
    wanted = wanted if wanted and wanted.isdisjoint(["all", "default"]) else set(types.values())
    return {id_ for id_, type_ in types.items() if type_ in unwanted or type_ not in wanted}


class _Reader:
    """Turns texts into sets of asset keys and check ids."""

    def __init__(self, workspace: Workspace, state: Path | None) -> None:
        self._workspace = workspace
        self._graph = workspace.graph
        self._state = state

    @cached_property
    def _dbt(self) -> "Selector":
        from pipelines.tools.dbt.internals.selectors import Selector

        return Selector(self._workspace, self._state)

    def selection(self, included: set[str], excluded: set[str]) -> Selection:
        graph, ids = self._graph, included - excluded
        keys = frozenset(ids & graph.nodes.keys())
        # A check that is left out along with its asset still guards what reads that asset.
        named = {id_ for id_ in excluded & graph.checks.keys() if graph.checks[id_].asset not in excluded}
        left_out = self._with_checks(keys) - ids | named
        return Selection(keys, frozenset(ids - keys), frozenset(left_out))

    def included(self, texts: Sequence[str]) -> set[str]:
        if not texts:
            return {*self._graph.nodes, *self._graph.checks}
        ids, for_dbt = set(), []
        for term in self._terms(texts):
            if (found := self._without_dbt(term)) is None:
                for_dbt.append(term)
                found = self._dbt.select([term])
            if not found and not _MAY_MATCH_NOTHING.search(term):
                raise UsageError(self._selects_nothing(term))
            ids |= found
        # With cautious selection, several terms together may select a test that none does alone.
        return ids | self._dbt.select(for_dbt) if for_dbt[1:] else ids

    def excluded(self, texts: Sequence[str]) -> set[str]:
        ids = set()
        for term in self._terms(texts):
            is_dagsters = _DAGSTER_SYNTAX.search(term)
            found = self._with_checks(self._by_dagster(term)) if is_dagsters else self._dbt.select([term])
            if not found:
                logging.getLogger(__name__).warning("--exclude %s", self._selects_nothing(term))
            ids |= found
        return ids

    def left_out_by_default(self) -> set[str]:
        files = (project.path / "selectors.yml" for project in self._workspace.config.projects.values())
        if not any(file.is_file() and b"default" in file.read_bytes() for file in files):
            return set()
        if left := self._dbt.left_out_by_default():
            note = "The default selector in selectors.yml leaves out %d assets and checks."
            logging.getLogger(__name__).warning(note, len(left))
        return left

    def _with_checks(self, keys: Iterable[str]) -> set[str]:
        return {id_ for key in keys for id_ in (key, *(check.id for check in self._graph.checks_on[key]))}

    def _without_dbt(self, term: str) -> set[str] | None:
        graph, core = self._graph, term.removeprefix("+").removesuffix("+")
        if term == "*":
            return self._with_checks(graph.nodes)
        if core in graph.nodes and "/" in core:  # a key of one part may be a model's name too
            above = graph.upstream([core]) if term.startswith("+") else {core}
            return self._with_checks(above.union(graph.downstream([core]) if term.endswith("+") else ()))
        if _DAGSTER_SYNTAX.search(term):
            return self._with_checks(self._by_dagster(term))
        if re.sub(r"^\d*\+|\+\d*$", "", term) in graph.nodes and "/" in core:
            return self._with_checks(self._dbt.select([term]) & graph.nodes.keys())
        if not (match := _TAG_OR_GROUP.fullmatch(term)):
            return None
        if match["method"] == "group":
            return self._with_checks(self._by_dagster(term)) or None
        tagged = {step.id for step in graph.needs if match["value"] in step.docs.tags}
        # Only dbt knows the tags of ephemeral models, which may have parents and children.
        found = self._dbt.select([term]) if match["up"] or match["down"] else tagged
        return tagged | self._with_checks(found & graph.nodes.keys()) or None

    def _by_dagster(self, text: str) -> set[str]:
        from dagster import AssetSelection, Config, DagsterError

        from pipelines.assets.specs import asset_spec
        from pipelines.dagster_internals.definitions import subsettable_assets
        from pipelines.sensors.run_requests import step_ids

        graph = self._graph
        # Dagster's syntax wants `key:` before each key.
        spelt = re.sub(r'(?<![\w/:".*-])[\w.-]+(?:/[\w.-]+)+(?![\w/*"])', r'key:"\g<0>"', text)
        specs = [asset_spec(self._workspace.config, graph, node) for node in graph.nodes.values()]
        assets = subsettable_assets("selection", specs, [], Config, iter)  # Dagster selects only what can run
        try:
            return set(step_ids(graph, AssetSelection.from_string(spelt).resolve([assets]), ()))
        except (DagsterError, ValueError, NotImplementedError) as error:
            raise UsageError(
                f"'{text}' is not a selection: {error}. Write key, key+, +key or tag:x."
            ) from None

    def _selects_nothing(self, term: str) -> str:
        nodes = self._graph.nodes.values()
        known = {
            each for n in nodes for each in (n.key, n.key.split("/")[-1], *map("tag:{}".format, n.docs.tags))
        }
        return f"'{term}' selects nothing.{suggest(term.strip('+@'), known)} `pipelines ls` lists the assets."

    def _terms(self, texts: Iterable[str]) -> Iterator[str]:
        """In dbt's syntax, a space stands between the terms of a union."""
        for text in map(str.strip, texts):
            is_one = not text or _DAGSTER_SYNTAX.search(text) or text.strip("+") in self._graph.nodes
            for term in [text] if is_one else text.split():
                yield from self._by_table(term)

    def _by_table(self, term: str) -> list[str]:
        """A term that has an asset's key in Dagster, with the key of each of its tables in place of that."""
        graph, core = self._graph, re.sub(r"^\d*\+|\+\d*$", "", term)
        keys = graph.by_dagster_key.get(tuple(core.split("/")), [])
        is_own_name = "/" in core or any(graph.nodes[key].tool == PYTHON for key in keys)
        return [term.replace(core, key) for key in keys] if keys and is_own_name else [term]
