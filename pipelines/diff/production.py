"""A branch's table against production's."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from pipelines.core.errors import UsageError
from pipelines.core.naming import Names
from pipelines.core.workspace import WorkspaceView
from pipelines.diff.compare import compare, require_columns
from pipelines.diff.difference import Difference


def against_production(
    workspace: WorkspaceView, names: Names, key: str, *, by: Sequence[str] = (), ignore: Collection[str] = ()
) -> Difference:
    node = workspace.graph.nodes[key]
    if node.external or not node.has_table:
        raise UsageError(
            f"{key} is not a table that is built here, so a branch has no copy of it to compare."
        )
    engine, ours, theirs = workspace.engine(node.engine), names.relation(key), names.production(key)
    if key in names.deferred:
        raise UsageError(f"{key} is the same as production's, so this branch reads it there and has no copy.")
    if ours == theirs:
        raise UsageError(
            f"{key} is built under production's own name here, so there is no other table to compare it "
            "with. Switch to a branch or set PIPELINES_BRANCH, or pass --rebuild."
        )
    with engine.session():
        existing = engine.kinds([ours, theirs])
        if ours not in existing:
            raise UsageError(f"{ours} does not exist yet. Run `pipelines build --select +{key}` first.")
        require_columns(engine, ours, [*by, *ignore])
        transfer = workspace.config.transfers.get(key)
        by = by or (transfer.key if transfer else node.unique_key)
        if theirs in existing:
            return compare(engine, ours, theirs, by, ignore)
        return replace(compare(engine, ours, None, by, ignore), note=f"Production has no {theirs} yet.")
