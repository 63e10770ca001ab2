"""Which branch this is, and what else git knows."""

import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pipelines.core.errors import UsageError

# For each provider, a pull request's own branch comes before the ref that was checked out.
BRANCH_VARIABLES = (
    "PIPELINES_BRANCH",
    "GITHUB_HEAD_REF",
    "GITHUB_REF_NAME",
    "CI_MERGE_REQUEST_SOURCE_BRANCH_NAME",
    "CI_COMMIT_REF_NAME",
    "BITBUCKET_BRANCH",
    "BUILDKITE_BRANCH",
    "CIRCLE_BRANCH",
    "SYSTEM_PULLREQUEST_SOURCEBRANCH",
    "BUILD_SOURCEBRANCH",
    "TRAVIS_PULL_REQUEST_BRANCH",
    "TRAVIS_BRANCH",
)
_JENKINS_VARIABLES = ("CHANGE_BRANCH", "BRANCH_NAME")
_HEADS = "refs/heads/"
_TIMEOUT_SECONDS = 120


def in_ci(environ: Mapping[str, str] = os.environ) -> bool:
    # Azure Pipelines sets TF_BUILD and not CI.
    return environ.get("CI", environ.get("TF_BUILD", "")).lower() in ("true", "1", "yes")


def current_branch(folder: Path, environ: Mapping[str, str] = os.environ) -> str | None:
    """Reads git's files itself: this runs on every poll, and starting git costs milliseconds."""
    for variable in BRANCH_VARIABLES + (_JENKINS_VARIABLES if "JENKINS_URL" in environ else ()):
        if branch := environ.get(variable):
            return branch.removeprefix(_HEADS)
    git_dir = _git_dir(folder)
    if git_dir is None:
        return None
    head = _read(git_dir / "HEAD")
    if head == f"ref: {_HEADS}.invalid":  # the reftable format keeps HEAD elsewhere
        branch = git(folder, "branch", "--show-current").strip()
        head = f"ref: {branch}" if branch else git(folder, "rev-parse", "HEAD")
    if head.startswith("ref: "):
        return head.removeprefix("ref: ").removeprefix(_HEADS)
    for rebase in ("rebase-merge", "rebase-apply"):
        with suppress(FileNotFoundError):
            if (rebased := _read(git_dir / rebase / "head-name")).startswith(_HEADS):
                return rebased.removeprefix(_HEADS)
    return f"detached-{head[:8]}"


def local_branches(folder: Path) -> set[str]:
    """Those of a clone, with the names that its worktrees have while their heads are detached."""
    refs = git(folder, "for-each-ref", "--format=%(refname)", _HEADS).split("\n")
    found = {ref.removeprefix(_HEADS) for ref in refs if ref}
    for line in git(folder, "worktree", "list", "--porcelain").split("\n"):
        if line.startswith("worktree ") and (tree := Path(line.removeprefix("worktree "))).is_dir():
            found.add(current_branch(tree, {}) or "")
    return found


def existing_branches(folder: Path) -> set[str]:
    """Those in this clone and on its remotes. The remotes are asked, as a clone may hold only some."""
    found = local_branches(folder)
    for remote in git(folder, "remote").split():
        lines = git(folder, "ls-remote", "--heads", remote).split("\n")
        found |= {line.partition("\t")[2].removeprefix(_HEADS) for line in lines if line}
    return found


def visited_branches(folder: Path) -> set[str]:
    """Those that have been checked out here, as far back as git's reflog goes."""
    with suppress(UsageError):  # there is no reflog before the first commit
        moves = re.findall(
            r"^checkout: moving from (\S+) to (\S+)$", git(folder, "reflog", "--format=%gs"), re.M
        )
        return {name for move in moves for name in move}
    return set()


def common_dir(folder: Path) -> Path | None:
    """The .git that a clone shares with its worktrees."""
    try:
        git_dir = _git_dir(folder)
    except UsageError:  # a worktree without its clone, which builds if PIPELINES_BRANCH is set
        return None
    if git_dir is None:
        return None
    link = git_dir / "commondir"
    return (git_dir / _read(link) if link.is_file() else git_dir).resolve()


def git(folder: Path, *arguments: str, variables: Mapping[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            env={**os.environ, **(variables or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise UsageError("This needs git, which is not on PATH. Install it.") from None
    except subprocess.TimeoutExpired:
        raise UsageError(f"`git {arguments[0]}` gave no answer in {_TIMEOUT_SECONDS} s.") from None
    if done.returncode:
        raise UsageError(f"`git {arguments[0]}` failed in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)


def _git_dir(folder: Path) -> Path | None:
    for parent in (folder, *folder.parents):
        found = parent / ".git"
        if found.is_file():  # a worktree or a submodule
            found = parent / _read(found).removeprefix("gitdir: ")
            if not (found / "HEAD").is_file():
                raise UsageError(
                    f"{parent / '.git'} points at {found}, which is missing, so the branch is unknown. "
                    "Run `git worktree repair`, or set PIPELINES_BRANCH."
                )
        if (found / "HEAD").is_file():
            return found
    return None


def _read(file: Path) -> str:
    return os.fsdecode(file.read_bytes()).strip()
