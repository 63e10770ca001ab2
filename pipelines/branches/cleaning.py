"""Finds and drops branches' schemas. Only what a branch has recorded is ever dropped."""

import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pipelines.branches.git import existing_branches, in_ci, local_branches, visited_branches
from pipelines.branches.identity import Origin, clone_id, creator, is_still_at, owner_of, repositories
from pipelines.branches.names import Owner
from pipelines.branches.ownership import BranchRecord, Ownership, Schema
from pipelines.branches.resolve import clean_marker, ownerships
from pipelines.core.errors import PipelinesError, UsageError
from pipelines.core.workspace import WorkspaceView
from pipelines.files import write_atomically


@dataclass(frozen=True)
class OwnedSchemas:
    """One branch's schemas on one engine."""

    ownership: Ownership
    record: BranchRecord

    @property
    def schemas(self) -> list[Schema]:
        return self.ownership.droppable(self.record)


@dataclass
class Choice:
    """What `clean` takes, and what it leaves although the user might expect it to go."""

    taken: list[OwnedSchemas] = field(default_factory=list)
    left: list[OwnedSchemas] = field(default_factory=list)


def held_by(workspace: WorkspaceView, owner: Owner) -> list[OwnedSchemas]:
    return [
        OwnedSchemas(each, record) for each in ownerships(workspace).values() if (record := each.find(owner))
    ]


def _recorded(workspace: WorkspaceView) -> list[OwnedSchemas]:
    return [
        OwnedSchemas(each, record) for each in ownerships(workspace).values() for record in each.everyone()
    ]


def _is_from(origin: Origin, clone: str, addresses: set[str]) -> bool:
    return bool(clone) and (origin.clone == clone or origin.repository in addresses)


def of_branch(workspace: WorkspaceView, branch: str, *, anyone: bool) -> Choice:
    """This user's or job's schemas. With `anyone`, also those that others in this repository made."""
    root, choice = workspace.config.root, Choice()
    # Outside CI, that includes what `pipelines ci --persist` left when it was run here.
    owners = [owner_of(root, branch, ci=ci) for ci in {in_ci(), True}]
    addresses = repositories(root) if anyone else set()
    for each in _recorded(workspace):
        record = each.record
        if record.owner.branch != branch or (in_ci() and not record.owner.ci):
            continue
        is_mine = any(each.ownership.is_held_by(record, owner) for owner in owners)
        is_ours = not record.origin.clone or _is_from(record.origin, clone_id(root), addresses)
        (choice.taken if is_mine or (anyone and is_ours) else choice.left).append(each)
    return choice


def of_gone_branches(workspace: WorkspaceView, current: str, *, anyone: bool) -> Choice:
    """Takes a branch only if it is known to be this repository's, and known to be gone."""
    root, choice = workspace.config.root, Choice()
    alive, visited = {*existing_branches(root), current}, visited_branches(root)
    clone, addresses = clone_id(root), repositories(root)
    for each in _recorded(workspace):
        record, branch = each.record, each.record.owner.branch
        is_mine = record.owner == owner_of(root, branch, ci=record.owner.ci)
        if branch in alive or not (anyone or is_mine or (record.creator == creator() and not in_ci())):
            continue
        if not record.owner.holder:  # release 0.1.0 did not record the repository
            is_gone = branch in visited and each.ownership.has_built_this_graph(record)
        elif _is_from(record.origin, clone, addresses):
            is_gone = record.origin.clone == clone or _is_gone_from_other_clone(record)
        else:
            continue
        (choice.taken if is_gone else choice.left).append(each)
    return choice


def _is_gone_from_other_clone(record: BranchRecord) -> bool:
    """A branch that was never pushed is absent from the remotes even while someone works on it."""
    origin = record.origin
    if origin.checked_out and not record.owner.ci and is_still_at(origin):
        with suppress(UsageError, OSError):
            return record.owner.branch not in local_branches(Path(origin.folder))
    return origin.pushed


def drop(workspace: WorkspaceView, found: list[OwnedSchemas]) -> None:
    """Carries on past an engine that fails, and then raises its error."""
    failure = None
    for each in found:
        try:
            each.ownership.drop(each.record)
        except PipelinesError as error:
            failure = failure or error
    if found:
        write_atomically(clean_marker(workspace.config), uuid.uuid4().bytes)
    if failure:
        raise failure
