"""The physical names that this process should use now."""

import time
from pathlib import Path

from pipelines.branches.deferral import deferral_for, differing_from_production
from pipelines.branches.git import current_branch, in_ci
from pipelines.branches.identity import origin_of, owner_of
from pipelines.branches.names import Owner, production_schemas
from pipelines.branches.ownership import Ownership, Schema
from pipelines.core.config import Config
from pipelines.core.errors import UsageError
from pipelines.core.graph import Relation
from pipelines.core.naming import STATE_SCHEMA, Names, SchemaId, production_name, written_schemas
from pipelines.core.workspace import WorkspaceView

# A `clean` in this folder is noticed at once, and one on another machine within this time.
_RECHECK_SECONDS = 10
_RECHECK_BILLED_SECONDS = 60


class BranchResolver:
    """Gives a workspace's `Names`, and remembers them for a while, as finding them takes queries."""

    def __init__(self, workspace: WorkspaceView) -> None:
        self._workspace = workspace
        # The names, what they are valid for, whether their schemas were created, and when to look again.
        self._known: tuple[Names, object, bool, float] | None = None
        self._period: float | None = None

    def names(self, *, create: bool) -> Names:
        config = self._workspace.config
        owner = current_owner(config)
        if owner is None:
            if create:
                refuse_protected(config)
            return Names(config, self._workspace.graph)
        valid_for = owner, _last_clean(config)
        # Watchers ask all the time. They must wake a billed warehouse only when its other looks do.
        quiet = max((engine.capabilities.quiet_seconds for engine in config.engines.values()), default=0)
        period = time.time() // quiet if quiet else None
        if self._known:
            names, was_valid_for, created, expires = self._known
            is_recent = time.monotonic() < expires or (not create and quiet and period == self._period)
            if was_valid_for == valid_for and (created or not create) and is_recent:
                return names
        names = branch_names(self._workspace, owner, create=create)
        if config.defer:
            names = deferral_for(self._workspace, differing_from_production(self._workspace)).apply(names)
        billed = any(engine.capabilities.billed for engine in config.engines.values())
        seconds = _RECHECK_BILLED_SECONDS if billed else _RECHECK_SECONDS
        self._known = names, valid_for, create, time.monotonic() + seconds
        self._period = period
        return names


def current_owner(config: Config) -> Owner | None:
    """None where names are plain: in production, on a protected branch, and with no branch."""
    if config.production:
        return None
    branch = current_branch(config.root)
    if not branch or branch in config.protected_branches:
        return None
    return owner_of(config.root, branch, ci=in_ci())


def refuse_protected(config: Config) -> None:
    """For a process with no branch of its own: only production may write to a shared engine."""
    shared = [name for name, engine in config.engines.items() if engine.capabilities.shared]
    if shared and not config.production:
        branch = current_branch(config.root)
        where = f"from the protected branch '{branch}'" if branch else "with no git branch"
        raise UsageError(
            f"Refusing to write to the shared engine '{shared[0]}' {where}. Switch to a branch of your own "
            "or set PIPELINES_BRANCH. To write production's tables, pass --env prod."
        )


def branch_names(workspace: WorkspaceView, owner: Owner, *, create: bool) -> Names:
    config, graph = workspace.config, workspace.graph
    written = written_schemas(config, graph)
    # An engine that only holds sources may allow no writes.
    in_use = {node.engine for key, node in graph.nodes.items() if not node.external or graph.checks_on[key]}
    origin = origin_of(config.root, owner.branch) if create else None
    schemas: dict[SchemaId, str] = {}
    for engine, ownership in ownerships(workspace).items():
        state = SchemaId(engine, STATE_SCHEMA)
        wanted = {
            each: _production_schema(config, each) for each in written - {state} if each.engine == engine
        }
        # The copy of a schema that is written without quotes must have a name that the engine does not fold.
        for node in (node for node in graph.nodes.values() if node.engine == engine and not node.external):
            if "schema" in node.unquoted:
                table = Names(config, graph).production(node.key)
                wanted[SchemaId(engine, node.relation.schema, node.relation.database)] = Schema(
                    table.schema, table.database
                )
        if create and engine in in_use:
            holding = ownership.take(owner, wanted.values(), origin)
        else:
            holding = ownership.plan(owner, wanted.values())
        schemas[state] = holding.state_schema
        schemas.update({each: holding.copies[plain] for each, plain in wanted.items()})
    return Names(config, graph, schemas)


def ownerships(workspace: WorkspaceView) -> dict[str, Ownership]:
    reserved = production_schemas(workspace.config, workspace.graph)
    keys = {key for key, node in workspace.graph.nodes.items() if not node.external}
    return {
        name: Ownership(workspace.engine(name), reserved[name], keys) for name in workspace.config.engines
    }


def clean_marker(config: Config) -> Path:
    """A file that each drop rewrites, to tell running processes that their schemas may be gone."""
    return config.local_dir / "last_clean"


def _last_clean(config: Config) -> bytes:
    try:
        return clean_marker(config).read_bytes()
    except OSError:
        return b""


def _production_schema(config: Config, schema: SchemaId) -> Schema:
    relation = production_name(config, schema.engine, Relation(schema.schema, "", schema.database))
    return Schema(relation.schema, relation.database)
