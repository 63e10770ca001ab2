"""Who is building a branch, and in which clone of which repository."""

import getpass
import os
import re
import socket
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock

from pipelines.branches.git import common_dir, current_branch, git, in_ci
from pipelines.branches.names import Owner
from pipelines.core.errors import UsageError
from pipelines.core.fingerprints import fingerprint
from pipelines.files import write_atomically

_ID_FILE = "pipelines-clone"
# What tells one job from another on GitHub, GitLab, Bitbucket, Buildkite, CircleCI, Azure, Travis, Jenkins.
_JOB_VARIABLES = (
    "GITHUB_RUN_ID",
    "GITHUB_JOB",
    "CI_JOB_ID",
    "BITBUCKET_STEP_UUID",
    "BUILDKITE_JOB_ID",
    "CIRCLE_WORKFLOW_JOB_ID",
    "BUILD_BUILDID",
    "SYSTEM_JOBID",
    "TRAVIS_JOB_ID",
    "BUILD_TAG",
)
# A URL, or git's short form for SSH. The groups are the host and the path.
_REMOTE = re.compile(r"(?:[\w+]+://(?:[^/]*@)?([^/:]+)(?::\d+)?/|(?:[^/@]*@)?([^/:]{2,}):(?!//))(.*)")


@dataclass(frozen=True)
class Origin:
    """Where a branch was last built from. It is all empty outside git, and in release 0.1.0's records."""

    clone: str = ""  # the clone's id
    host: str = ""
    folder: str = ""  # the clone's .git
    repository: str = ""  # a hash of the address that the branch is pushed to
    pushed: bool = False
    checked_out: bool = False  # git was on that branch, so the name was not just a variable's value


def user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""


def creator() -> str:
    """For people to read."""
    return "CI" if in_ci() else "@".join(filter(None, (user(), socket.gethostname())))


def owner_of(folder: Path, branch: str, *, ci: bool) -> Owner:
    """The branch as this user has it in this clone, or as this CI job has it."""
    who = [os.environ.get(name) for name in _JOB_VARIABLES] if in_ci() else user()
    holder = os.environ.get("PIPELINES_OWNER") or fingerprint(clone_id(folder) or str(folder), who)[:12]
    return Owner(branch, ci, holder)


def clone_id(folder: Path) -> str:
    """An id that a clone shares with its worktrees, and keeps when it is moved. Empty outside git."""
    shared = common_dir(folder)
    return _clone_id(shared) if shared else ""


@cache
def _clone_id(shared: Path) -> str:
    file = shared / _ID_FILE
    try:
        with FileLock(file.with_suffix(".lock")):
            known, place = _stored_id(file)
            if place != str(shared):
                earlier = Path(place, _ID_FILE)
                is_copy = known and _stored_id(earlier)[0] == known and not earlier.samefile(file)
                known = known if known and not is_copy else uuid.uuid4().hex
                write_atomically(file, os.fsencode(f"{known}\n{shared}"))
            return known
    except OSError:  # the clone is read-only
        return _stored_id(file)[0] or fingerprint(socket.gethostname(), str(shared))


def is_still_at(origin: Origin) -> bool:
    """Whether that clone is on this machine, in the folder that it had."""
    is_here = origin.host == socket.gethostname() and Path(origin.folder).is_absolute()
    return is_here and _stored_id(Path(origin.folder, _ID_FILE))[0] == origin.clone


def _stored_id(file: Path) -> tuple[str, str]:
    """The id, and the folder that the file was written in."""
    with suppress(OSError):
        known, _, place = os.fsdecode(file.read_bytes()).partition("\n")
        return known, place
    return "", ""


def origin_of(folder: Path, branch: str) -> Origin:
    if not (shared := common_dir(folder)):
        return Origin()
    repository, pushed, checked_out = "", False, False
    with suppress(UsageError):  # building needs no git program
        checked_out = current_branch(folder, {}) == branch
        remotes = _remotes(folder)
        tracked = git(folder, "for-each-ref", "--format=%(refname)", "refs/remotes/").split("\n")
        holding = [name for name in remotes if f"refs/remotes/{name}/{branch}" in tracked]
        name = min(holding or remotes, key=lambda name: name != "origin", default=None)
        repository = remotes[name] if name else address(str(shared), folder)
        pushed = bool(holding) or in_ci()
    return Origin(clone_id(folder), socket.gethostname(), str(shared), repository, pushed, checked_out)


def repositories(folder: Path) -> set[str]:
    """The addresses of this clone and of its remotes, as `Origin.repository` has them."""
    shared = common_dir(folder)
    return {address(str(shared), folder), *_remotes(folder).values()} if shared else set()


def _remotes(folder: Path) -> dict[str, str]:
    names = git(folder, "remote").split()
    return {name: address(git(folder, "remote", "get-url", name).strip(), folder) for name in names}


def address(url: str, folder: Path) -> str:
    """A hash that is the same for a repository's HTTPS and SSH addresses, whatever login they hold."""
    if remote := _REMOTE.fullmatch(url):
        host, path = remote[1] or remote[2], remote[3].lower()
    else:
        host, path = socket.gethostname(), str((folder / url.removeprefix("file://")).resolve())
    return fingerprint(host.lower(), path.strip("/").removesuffix(".git").strip("/"))
