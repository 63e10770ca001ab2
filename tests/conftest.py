import gc
import os
import subprocess

import pytest

from pipelines.cli.scaffold.adopt import example_files
from pipelines.cli.scaffold.files import write_new
from tests.support import servers
from tests.support.project import Project
from tests.support.servers import bigquery

# The checkout's own branch and CI provider must not decide the names that tests see.
for variable in [
    name for name in os.environ if name == "CI" or name.startswith(("PIPELINES_ENV", "GITHUB_"))
]:
    del os.environ[variable]
os.environ.pop("PIPELINES_CONFIG", None)
os.environ.pop("PIPELINES_BRANCH", None)
os.environ.pop("PIPELINES_OWNER", None)
os.environ.pop("PIPELINES_DEFER", None)
os.environ.pop("DAGSTER_HOME", None)
os.environ.update(DO_NOT_TRACK="1", DAGSTER_DISABLE_TELEMETRY="1")
gc.set_threshold(100_000)  # as the `pipelines` command does


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path / "team")
    yield made
    made.close()


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Otherwise every full collection walks all the libraries that earlier tests have loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _analyzed_bigquery_statements():
    yield
    bigquery.check_statements()


@pytest.fixture
def git(project):
    """Runs git in the project's folder, which becomes a repository on main."""

    def run(*arguments):
        settings = [
            "-c",
            "user.name=Tester",
            "-c",
            "user.email=tester@example.com",
            "-c",
            "commit.gpgsign=false",
        ]
        done = subprocess.run(
            ["git", *settings, *arguments], cwd=project.root, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    project.write({".gitignore": ".pipelines/\n"})
    run("init", "--initial-branch=main")
    run("commit", "--allow-empty", "--message=Start")
    return run


@pytest.fixture
def example(project):
    write_new(project.root, example_files(project.root))
    return project


@pytest.fixture
def postgres(tmp_path):
    with servers.database("postgres", tmp_path) as table:
        yield table
