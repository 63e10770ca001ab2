"""A throwaway PostgreSQL cluster, from the programs that Debian's `postgresql` package installs."""

import atexit
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import psycopg2
from tenacity import retry, stop_after_delay, wait_fixed

from tests.support.servers import free_port, unavailable

PARAMETER = "%({})s"
USER = "tester"
PASSWORD = "pw-for-the-test-cluster"


def _programs():
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda p: float(p.parts[-3]))
    initdb = installed[-1] if installed else shutil.which("initdb")
    if not initdb:
        unavailable("PostgreSQL is not installed (apt-get install postgresql).")
    return Path(initdb).parent


class Cluster:
    def __init__(self, files=(), **settings):
        """`files` are copied to its data folder, and `settings` are those of postgresql.conf."""
        programs = _programs()
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="pipelines-postgres-"))
        (self.folder / "password").write_text(PASSWORD)
        owner = {"cwd": self.folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            owner["user"] = "nobody"
            for path in (self.folder, self.folder / "password"):
                shutil.chown(path, "nobody")
        options = ["--auth=password", "--pwfile=password", "--encoding=UTF8", "--locale=C", "--no-sync"]
        subprocess.run(
            [programs / "initdb", "-D", "data", "-U", USER, *options],
            check=True,
            capture_output=True,
            **owner,
        )
        for file in files:
            copy = shutil.copy(file, self.folder / "data")
            shutil.chown(copy, self.folder.stat().st_uid)
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "off",
            "timezone": "UTC",
            **settings,
        }
        self._command = [programs / "postgres", "-D", "data", *(f"--{k}={v}" for k, v in settings.items())]
        self._owner = owner
        atexit.register(self.stop)
        self._start()

    @property
    def pid(self):
        return self._process.pid

    def crash_and_restart(self):
        """The server recovers from its log, and loses its statistics."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()
        self._start()

    def _start(self):
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, **self._owner)
        retry(stop=stop_after_delay(60), wait=wait_fixed(0.05), reraise=True)(self.run)("SELECT 1")

    def table(self, dbname):
        """The `[engines.x]` table of one of its databases."""
        login = {"host": "127.0.0.1", "port": self.port, "user": USER, "password": PASSWORD}
        return {"type": "postgres", **login, "dbname": dbname}

    def run(self, sql, dbname="postgres"):
        login = {name: value for name, value in self.table(dbname).items() if name != "type"}
        with closing(psycopg2.connect(**login)) as link:
            link.autocommit = True
            link.cursor().execute(sql)

    @contextmanager
    def database(self):
        name = f"db_{uuid.uuid4().hex[:12]}"
        self.run(f"CREATE DATABASE {name}")
        try:
            yield self.table(name)
        finally:
            self.run(f"DROP DATABASE {name} WITH (FORCE)")

    def stop(self):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


@cache
def cluster():
    return Cluster()


def fresh(folder=None):
    return cluster().database()
