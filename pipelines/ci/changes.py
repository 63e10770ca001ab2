"""What has changed since a git revision, by the same code hashes that decide what is out of date."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pipelines.branches.deferral import Deferral, deferral_for
from pipelines.branches.git import git
from pipelines.core.errors import UsageError
from pipelines.core.graph import Node, Step
from pipelines.core.implicit import InputKind
from pipelines.core.requests import build_request
from pipelines.tools.loader import install_packages
from pipelines.workspace import Workspace, load_config


def commit_of(folder: Path, revision: str) -> str:
    git(folder, "rev-parse", "--git-dir")
    try:
        return git(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
    except UsageError:
        raise UsageError(
            f"--changed-since: git does not know '{revision}'. Check the name, and in a shallow clone, "
            "fetch it first."
        ) from None


def deferral_since(workspace: Workspace, commit: str, log: Callable[[str], None]) -> Deferral:
    graph = workspace.graph
    try:
        earlier = _workspace_at(workspace, commit)
    except UsageError as error:  # the branch may be the one that adds the projects, or fixes them
        log(f"Building everything, as the projects at {commit[:8]} cannot be loaded: {error}")
        return Deferral()
    before = earlier.graph
    assets = {
        key
        for key, node in graph.nodes.items()
        if _differs(node, before.nodes.get(key)) or _reads_an_edit(node, workspace, earlier)
    }
    checks = {c for c in build_request(graph).checks if _differs(graph.checks[c], before.checks.get(c))}
    deferral = deferral_for(workspace, assets | checks)
    if more := build_request(graph).assets - deferral.deferred - graph.downstream(assets):
        log(f"Also building what cannot be read from production: {', '.join(sorted(more))}.")
    return deferral


def _differs(step: Step, before: Step | None) -> bool:
    if before is None:
        return not (isinstance(step, Node) and step.external)
    return (step.code_hash, step.kind, set(step.reads)) != (before.code_hash, before.kind, set(before.reads))


def _reads_an_edit(node: Node, now: Workspace, earlier: Workspace) -> bool:
    """Whether a definition that its Jinja is foreseen to read, such as a column's `meta`, has changed."""
    name = node.project or ""
    return any(
        name not in earlier.config.projects
        or now.project(name).definition_hash(read.subject)
        != earlier.project(name).definition_hash(read.subject)
        for read in node.implicit
        if read.kind is InputKind.DEFINITION
    )


def _workspace_at(workspace: Workspace, commit: str) -> Workspace:
    """Its projects are loaded, since their files are gone once this returns."""
    config = workspace.config
    top = Path(git(config.root, "rev-parse", "--show-toplevel").removesuffix("\n")).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        # With an index of its own, this leaves the user's repository untouched.
        index, tree = {"GIT_INDEX_FILE": f"{scratch}/index"}, Path(scratch, "tree").resolve()
        git(top, "read-tree", commit, variables=index)
        git(top, "checkout-index", "--all", f"--prefix={tree}/", variables=index)
        old = load_config(tree / config.file.relative_to(top), config.env)
        # A project outside the repository has no past to compare with, so all of it counts as new.
        projects = {name: each for name, each in old.projects.items() if each.path.is_relative_to(tree)}
        old = replace(old, projects=projects, engines={**old.engines, **config.engines})
        for name in projects:
            install_packages(old, name)
        earlier = Workspace(old)
        earlier.graph  # noqa: B018
        return earlier
