"""People, clones, repositories and CI jobs that use one branch name on one database."""

import json
import shutil
import subprocess

import pytest

from pipelines.branches.identity import address
from tests.support.project import Project
from tests.support.servers import engines_toml
from tests.support.shop import command


class Clone(Project):
    """A repository with one SQLX table, which says who built it."""

    def git(self, *arguments):
        identity = ["-c", "user.name=Tester", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]
        subprocess.run(
            ["git", *identity, *map(str, arguments)], cwd=self.root, check=True, capture_output=True
        )

    def build_as(self, author, branch=None):
        if branch:
            self.git("checkout", "-B", branch)
        [model] = (self.root / "sqlx/definitions").iterdir()
        model.write_text(f"config {{ type: 'table' }}\nSELECT '{author}' AS author")
        assert self.sync().ok

    def delete(self, branch):
        self.git("checkout", "--force", "main")
        self.git("branch", "-D", branch)

    def clean(self, *arguments):
        done = command(self, "clean", "--yes", *arguments)
        assert done.exit_code == 0
        return done.stderr


class Team:
    def __init__(self, folder, engine):
        self.folder, self.engine, self.clones = folder, engine, []

    def open(self, name):
        self.clones.append(Clone(self.folder / name))
        return self.clones[-1]

    def repository(self, model):
        made = self.open(model).write(
            {
                "pipelines.toml": engines_toml(db=self.engine) + '\n[projects.shop]\npath = "sqlx"\n',
                "sqlx/workflow_settings.yaml": "dataformCoreVersion: 3.0.62\n"
                "defaultProject: shop\ndefaultDataset: mart\n",
                f"sqlx/definitions/{model}.sqlx": "config { type: 'table' }\nSELECT 'main' AS author",
            }
        )
        made.git("init", "--initial-branch=main")
        made.git("add", ".")
        made.git("commit", "--message=Start")
        return made

    def clone(self, origin, name):
        made = self.open(name)
        made.git("clone", origin.root, ".")
        return made

    def sql(self, query):
        return self.clones[-1].sql("db", query)

    def authors(self):
        tables = self.sql("SELECT schemaname, tablename FROM pg_tables WHERE schemaname LIKE '%\\_mart'")
        return sorted(self.sql("SELECT * FROM {}.{}".format(*t.values()))[0]["author"] for t in tables)

    def edit_records(self, edit):
        for row in self.sql("SELECT schemaname FROM pg_tables WHERE tablename = 'records'"):
            records = self.clones[-1].workspace.engine("db").records
            stored = json.loads(records.read(row["schemaname"])["branch"])
            records.write(row["schemaname"], {"branch": json.dumps(edit(stored))})


@pytest.fixture
def team(tmp_path, postgres):
    made = Team(tmp_path, postgres)
    yield made
    for clone in made.clones:
        clone.close()


def test_clones_people_and_repositories_with_one_branch_name_keep_their_own_tables(team, monkeypatch):
    origin = team.repository("orders")
    first, second, other = team.clone(origin, "a"), team.clone(origin, "b"), team.repository("invoices")
    for clone, author in ((first, "first"), (second, "second"), (other, "other")):
        clone.build_as(author, "fix")
    shutil.copytree(first.root, team.folder / "copy")
    team.open("copy").build_as("copy")
    with monkeypatch.context() as patch:
        patch.setenv("LOGNAME", "guest")
        first.build_as("guest")
    assert team.authors() == ["copy", "first", "guest", "other", "second"]

    assert "Left branch 'fix', made by guest@" in first.clean()
    assert team.authors() == ["copy", "guest", "other", "second"]
    second.root.rename(team.folder / "moved")
    moved = team.open("moved")
    moved.build_as("moved")  # in its old schemas, although the plain names are free now
    assert team.authors() == ["copy", "guest", "moved", "other"]
    moved.clean("--anyone")
    assert team.authors() == ["other"]


def test_ci_jobs_keep_their_own_schemas_unless_they_name_one_owner(team, monkeypatch):
    runner = team.repository("orders")
    monkeypatch.setenv("CI", "true")
    for job in "123456":  # more than there are candidates for a state schema's name
        monkeypatch.setenv("CI_JOB_ID", job)
        runner.build_as(job, "fix")
    assert command(runner, "ci").exit_code == 0
    runner.clean()
    assert team.authors() == list("12345")

    monkeypatch.setenv("PIPELINES_OWNER", "review")
    runner.build_as("earlier job")
    team.clone(runner, "later").build_as("later job", "fix")
    assert team.authors() == [*"12345", "later job"]
    runner.clean("--anyone")
    assert team.authors() == []


def test_gone_takes_only_this_repositorys_branches_that_are_known_to_be_gone(team):
    origin, billing = team.repository("orders"), team.repository("invoices")
    mine, theirs = team.clone(origin, "mine"), team.clone(origin, "theirs")
    billing.build_as("billing", "in-progress")
    mine.build_as("finished", "finished")
    mine.delete("finished")
    mine.git("worktree", "add", "--detach", team.folder / "tree")
    team.open("tree").build_as("worktree")
    theirs.git("push", "origin", "main:merged")
    theirs.build_as("merged", "merged")
    theirs.build_as("unpushed", "unpushed")
    origin.git("branch", "-D", "merged")

    mine.clean("--gone")
    assert team.authors() == ["billing", "merged", "unpushed", "worktree"]
    team.edit_records(lambda old: {**old, "creator": "bo@far", "origin": {**old["origin"], "host": "far"}})
    mine.clean("--gone")
    assert "merged" in team.authors()
    assert "Left branch 'unpushed'" in mine.clean("--gone", "--anyone")
    assert team.authors() == ["billing", "unpushed", "worktree"]


def test_gone_leaves_a_name_that_was_no_git_branch_and_a_clone_that_has_moved(team, monkeypatch):
    origin = team.repository("orders")
    mine, named, moving = (team.clone(origin, name) for name in ("mine", "named", "moving"))
    with monkeypatch.context() as patch:
        patch.setenv("PIPELINES_BRANCH", "sandbox")
        named.build_as("sandbox")
    named.build_as("finished", "finished")
    named.delete("finished")
    moving.build_as("moved", "unpushed")
    moving.root.rename(team.folder / "moved")
    team.clone(origin, "moving")
    assert "Left branch 'sandbox'" in mine.clean("--gone", "--anyone")
    assert team.authors() == ["moved", "sandbox"]


def test_the_first_releases_schemas_go_to_the_user_and_the_repository_that_made_them(team, monkeypatch):
    shop, billing = team.repository("orders"), team.repository("invoices")
    for clone, branch in ((shop, "finished"), (shop, "fix"), (billing, "in-progress")):
        clone.build_as(branch, branch)
    team.edit_records(lambda old: {k: v for k, v in old.items() if k not in ("holder", "origin")})
    shop.git("checkout", "-b", "in-progress")  # a name that the other repository uses too
    shop.delete("in-progress")
    shop.git("branch", "-D", "finished")
    shop.clean("--gone", "--anyone")
    assert team.authors() == ["fix", "in-progress"]

    billing.build_as("billing", "fix")
    with monkeypatch.context() as patch:
        patch.setenv("LOGNAME", "guest")
        shop.build_as("guest", "fix")
    shop.build_as("taken over")
    team.clone(shop, "second").build_as("second", "fix")
    assert team.authors() == ["billing", "guest", "in-progress", "second", "taken over"]
    assert team.sql("SELECT author FROM fix_mart.orders") == [{"author": "taken over"}]


def test_a_repository_has_one_address_however_it_is_reached(tmp_path):
    same = [
        "https://example.com/acme/shop",
        "https://job:t0ken@Example.com:8443/acme/shop.git/",
        "git@example.com:acme/shop.git",
        "ssh://git@example.com:22/acme/shop",
    ]
    assert len({address(url, tmp_path) for url in same}) == 1
    others = ["https://example.com/bo/shop", "https://example.org/acme/shop", "/acme/shop", same[0]]
    assert len({address(url, tmp_path) for url in others}) == 4
    assert address("file:///acme/shop/.git", tmp_path) == address("/acme/shop", tmp_path)
