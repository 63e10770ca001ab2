import shutil
import subprocess
import sys

import duckdb
import pytest

from pipelines.core.errors import UnreachableError
from pipelines.engines.duckdb import file
from tests.support.checked import Mart
from tests.support.samples import DUCKDB

HOLD = """
import duckdb, sys, time
db = duckdb.connect(sys.argv[1])
print(flush=True)
time.sleep(float(sys.argv[2]))
"""
ENGINE = """
from pipelines.workspace import Workspace
engine = Workspace.load().engine("db")
"""
INSERT = (
    ENGINE
    + """
for _ in range(15):
    engine.execute("insert into t values (1)")
"""
)


def outsider(project, seconds):
    project.sql("db", "create table t (x int)")
    path = project.root / ".pipelines/db.duckdb"
    process = subprocess.Popen([sys.executable, "-c", HOLD, path, str(seconds)], stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def test_a_busy_file_is_waited_for(project):
    with outsider(project.write({"pipelines.toml": DUCKDB}), 0.5):
        assert project.sql("db", "select count(*) as n from t") == [{"n": 0}]


def test_a_file_that_stays_busy_is_named(project):
    with outsider(project.write({"pipelines.toml": DUCKDB + "lock_timeout = 0.2"}), 60) as process:
        with pytest.raises(UnreachableError, match=r"db\.duckdb stayed busy"):
            project.sql("db", "select 1")
        process.kill()


def test_the_file_is_locked_before_its_header_is_read(project):
    """DuckDB reads a plain path early to tell what kind of file it is, and then takes a Parquet file."""
    project.write({"pipelines.toml": DUCKDB + 'path = "rows.parquet"'})
    duckdb.connect().execute(f"copy (select 1) to '{project.root / 'rows.parquet'}'")
    duckdb.connect(project.root / "rows.parquet").close()
    with pytest.raises(UnreachableError, match="not a valid DuckDB"):
        project.sql("db", "select 1")


@pytest.mark.parametrize("storage", ["v1.0.0", "latest"])
def test_a_program_that_read_the_header_before_our_checkpoint_is_turned_away(project, storage):
    path = project.write({"pipelines.toml": DUCKDB + 'path = "db.duckdb"'}).root / "db.duckdb"
    with duckdb.connect(path, config={"storage_compatibility_version": storage}) as database:
        database.execute("create table t (x int)")

    def swap_header(header):
        with path.open("r+b") as file:
            before = file.read(len(header))
            file.seek(0)
            file.write(header)
        return before

    old = path.read_bytes()[: 3 * 4096]
    project.sql("db", "insert into t values (1)")
    new = swap_header(old)
    with pytest.raises(duckdb.Error, match="replaying WAL"):
        duckdb.connect(path)
    swap_header(new)
    with duckdb.connect(path) as database:
        assert database.sql("from t").fetchall() == [(1,)]
        assert not database.sql("from duckdb_functions() where not internal").fetchall()


def test_a_backup_can_be_copied_over_the_file(project):
    project.write({"pipelines.toml": DUCKDB}).sql("db", "create table t as select 1 as x")
    path = project.root / ".pipelines/db.duckdb"
    backup = shutil.copy(path, project.root / "backup")
    project.sql("db", "insert into t values (2)")
    shutil.move(backup, path)
    assert project.sql("db", "from t") == [{"x": 1}]


def test_a_connection_that_the_caller_has_open_is_joined(project):
    project.write({"pipelines.toml": DUCKDB + 'path = "db.duckdb"'})
    with duckdb.connect(project.root / "db.duckdb") as own:
        project.sql("db", "create table t as select 1 as x")
        assert own.sql("from t").fetchall() == [(1,)]


def test_a_finished_run_leaves_everything_in_the_one_file(project):
    project.write({"pipelines.toml": DUCKDB + '[transfers."db/main/b"]\nfrom = "db/main/a"'})
    project.sql("db", "create table a as select 1 as x")
    assert project.sync().ok
    copy = shutil.copy(project.root / ".pipelines/db.duckdb", project.root / "copy.duckdb")
    assert duckdb.connect(copy).sql("from b").fetchall() == [(1,)]


def test_the_next_command_removes_a_dead_claim_even_with_nothing_to_build(project):
    claim = f"import os\n{ENGINE}held = engine.claims.take('s', ['a'])\nos._exit(0)"
    subprocess.run(
        [sys.executable, "-c", claim], cwd=project.write({"pipelines.toml": DUCKDB}).root, check=True
    )
    assert list(project.root.glob(".pipelines/*.locks/claim-*"))
    project.sql("db", "select 1")
    assert not list(project.root.glob(".pipelines/*.locks/claim-*"))


def test_writers_in_several_processes_lose_nothing(project):
    project.write({"pipelines.toml": DUCKDB}).sql("db", "create table t (x int)")
    writers = [subprocess.Popen([sys.executable, "-c", INSERT], cwd=project.root) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert project.sql("db", "select count(*) as n from t") == [{"n": 45}]


def is_locked(path):
    opening = "import duckdb, sys; duckdb.connect(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", opening, path], capture_output=True, text=True)
    return "Could not set lock" in done.stderr


def test_the_callers_code_can_open_the_file_by_its_path_while_we_hold_it(project, monkeypatch):
    engine = project.write({"pipelines.toml": DUCKDB + 'path = "db.duckdb"'}).workspace.engine("db")
    monkeypatch.chdir(project.root)
    with engine.session():
        engine.execute("create table t as select 1 as x")
        with duckdb.connect("db.duckdb") as own:
            own.execute("insert into t values (2)")
        kept = duckdb.connect(database=project.root / "db.duckdb")
        assert engine.query("select sum(x) as n from t") == [{"n": 3}]
    with kept, duckdb.connect("db.duckdb") as own:
        assert own.sql("select sum(x) from t").fetchall() == [(3,)]
        assert is_locked("db.duckdb")
    assert not is_locked("db.duckdb")


@pytest.mark.skipif(sys.platform != "linux", reason="needs locks that belong to a descriptor")
def test_the_file_stays_locked_when_the_callers_code_copies_it(project):
    engine = project.write({"pipelines.toml": DUCKDB + 'path = "db.duckdb"'}).workspace.engine("db")
    with engine.session():
        shutil.copy(project.root / "db.duckdb", project.root / "backup")
        assert is_locked(project.root / "db.duckdb")


def test_a_forked_child_does_not_keep_a_dead_processs_lock(project):
    forking = f"""import os, sys{ENGINE}
with engine.session():
    if not os.fork():
        print(flush=True)
        sys.stdin.read()
    os._exit(0)
"""
    project.write({"pipelines.toml": DUCKDB + 'path = "db.duckdb"'})
    with subprocess.Popen(
        [sys.executable, "-c", forking], cwd=project.root, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        parent.wait()
        assert not is_locked(project.root / "db.duckdb")


def test_a_python_model_can_open_the_file_by_its_path(project):
    path = project.root / "db.duckdb"
    model = f"""
import duckdb

def model(dbt, session):
    with duckdb.connect("{path}") as own:
        [(total,)] = own.sql("select sum(amount) from raw.orders").fetchall()
    return session.sql(f"select {{total}} as id")
"""
    mart = Mart(project, {"type": "duckdb", "path": str(path)}).dbt({"models/total.py": model})
    mart.syncs()
    assert mart.ids("total") == [30]


def write_outside(path, sql):
    script = "import duckdb, sys; duckdb.connect(sys.argv[1]).execute(sys.argv[2])"
    subprocess.run([sys.executable, "-c", script, f"duckdb:{path}", sql], check=True)


def test_a_watcher_keeps_its_instance_and_not_the_file(project, monkeypatch):
    path = project.write({"pipelines.toml": DUCKDB + 'path = "it\'s.duckdb"'}).root / "it's.duckdb"
    engine = project.workspace.engine("db")
    engine.keep_warm(only_watches=True)
    engine.execute("create table t as select 1 as x")
    with monkeypatch.context() as patch:
        patch.setattr(file, "_duckdb_connect", None)  # so that no new instance can start
        write_outside(path, "insert into t values (2)")
        assert engine.query("select sum(x) as n from t") == [{"n": 3}]
        shutil.copy(path, backup := path.with_name("backup"))
        engine.execute("insert into t values (4)")
    backup.replace(path)
    assert engine.query("select sum(x) as n from t") == [{"n": 3}]
    for address in (path, f"duckdb:{path}"):
        with duckdb.connect(address) as own:
            assert engine.query("select count(*) as n from t") == [{"n": 2}]
            assert own.execute("select sum(x) from t").fetchall() == [(3,)]
        engine.query("from t")


def test_a_warm_run_finds_nothing_that_the_last_one_set(project):
    engine = project.write({"pipelines.toml": DUCKDB}).workspace.engine("db")
    engine.keep_warm(only_watches=False)
    for statement in ("set global default_order = 'desc'", "attach ':memory:' as extra"):
        for _ in range(2):
            with engine.deferred_maintenance(), engine.hold():
                engine.execute("create or replace table t as from range(2)")
                assert engine.query("from t order by 1 limit 1") == [{"range": 0}]
                engine.execute(statement)


@pytest.mark.parametrize("prefix", ["", "duckdb:"])
def test_a_connect_that_was_imported_early_reaches_the_file_and_not_the_kept_instance(project, prefix):
    engine = project.write({"pipelines.toml": DUCKDB}).workspace.engine("db")
    address = f"{prefix}{engine.settings.path.resolve()}"
    engine.keep_warm(only_watches=True)
    engine.execute("create table t as select 1 as x")
    with file._duckdb_connect(address) as own:
        own.execute("create or replace table t as select 2 as x")
        assert engine.query("from t") == [{"x": 2}]
    assert engine.query("from t") == [{"x": 2}]
    with engine.session():
        with pytest.raises(duckdb.ResourceInUseException):  # a second instance would corrupt the file
            file._duckdb_connect(address)
        with duckdb.connect(address) as own:
            assert own.execute("from t").fetchall() == [(2,)]
