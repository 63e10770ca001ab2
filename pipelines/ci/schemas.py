"""The schemas that a CI run builds in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from pipelines.branches import cleaning
from pipelines.branches.deferral import Deferral
from pipelines.branches.git import current_branch
from pipelines.branches.identity import owner_of
from pipelines.branches.names import Owner
from pipelines.branches.resolve import branch_names, current_owner, refuse_protected
from pipelines.core.config import Config
from pipelines.core.errors import UsageError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.naming import Names
from pipelines.workspace import Workspace


def ci_owner(config: Config) -> Owner:
    """Never plain names, even where a build would use them, and never a developer's own schemas."""
    if config.production:
        raise UsageError(
            "`ci` does not run under --env prod. Add an [env.ci] overlay for the same engines, with a login "
            "that cannot write production's schemas, and pass --env ci."
        )
    if current_owner(config) is None:
        refuse_protected(config)
    return owner_of(config.root, current_branch(config.root) or "", ci=True)


@contextmanager
def one_run_at_a_time(config: Config, owner: Owner, log: Callable[[str], None]) -> Iterator[None]:
    """Two runs for one owner would have the same schemas, and each would drop the other's."""
    lock = FileLock(config.local_dir / "ci" / f"{fingerprint(owner.branch, owner.holder)}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log("Waiting for another `pipelines ci` of this branch in this folder.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def fresh_names(workspace: Workspace, owner: Owner, deferral: Deferral) -> Names:
    """Empty schemas for all that is not deferred."""
    drop_schemas(workspace, owner)  # an earlier run may have kept them, or been killed
    return deferral.apply(branch_names(workspace, owner, create=True))


def drop_schemas(workspace: Workspace, owner: Owner) -> int:
    found = cleaning.held_by(workspace, owner)
    cleaning.drop(workspace, found)
    return sum(len(each.schemas) for each in found)
