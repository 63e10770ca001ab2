"""A real Apache Spark from the package pyspark, as a Thrift server on loopback. It needs Java 17.

`python -m tests.support.servers.spark` installs it ahead of time.
"""

import atexit
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from tests.support.servers import free_port, require_adapter, tool_environment, unavailable

PARAMETER = ":{}"
_SETTINGS = {
    "spark.master": "local[2]",
    "spark.ui.enabled": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.sql.artifact.isolation.enabled": "false",  # or each session would compile its queries again
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.shuffle.partitions": "2",
}
# Compiling each query would take longer than running it.
_FOR_TINY_TABLES = {
    "spark.sql.shuffle.partitions": "1",
    "spark.default.parallelism": "1",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
}


def install():
    """Returns Spark's home folder."""
    python = tool_environment("pyspark", ("pyspark==4.3.0",))
    return next(python.parents[1].glob("lib/*/site-packages/pyspark"))


class Server:
    def __init__(self, for_tiny_tables=True):
        require_adapter("spark")
        if not shutil.which("java"):
            unavailable("Spark needs Java 17 (apt-get install openjdk-17-jre-headless).")
        home, self.port = install(), free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="pipelines-spark-"))
        hive = {
            "hive.server2.thrift.port": self.port,
            "hive.server2.thrift.bind.host": "127.0.0.1",
            "hive.server2.enable.doAs": "false",
            "hive.server2.logging.operation.enabled": "false",
            "hive.exec.scratchdir": self.folder / "scratch",
            "javax.jdo.option.ConnectionURL": "jdbc:derby:memory:metastore;create=true",
        }
        java = f"-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xverify:none -Djava.io.tmpdir={self.folder}"
        settings = _SETTINGS | (_FOR_TINY_TABLES if for_tiny_tables else {})
        command = [
            *("bash", home / "bin/spark-submit", "--driver-memory", "2g", "--driver-java-options", java),
            *("--class", "org.apache.spark.sql.hive.thriftserver.HiveThriftServer2"),
            *(part for name, value in settings.items() for part in ("--conf", f"{name}={value}")),
            "spark-internal",
            *(part for name, value in hive.items() for part in ("--hiveconf", f"{name}={value}")),
        ]
        variables = {"SPARK_HOME": home, "SPARK_LOCAL_IP": "127.0.0.1", "SPARK_CONF_DIR": self.folder}
        (self.folder / "log4j2.properties").write_text(
            "rootLogger.level = fatal\nrootLogger.appenderRef.all.ref = all\n"
            "appender.all.type = Console\nappender.all.name = all\n"
        )
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env={**os.environ, **variables}, stdout=log, stderr=log
            )
        atexit.register(self.stop)
        while not self._is_listening():
            assert self.process.poll() is None, f"Spark did not start:\n{(self.folder / 'log').read_text()}"
            time.sleep(0.2)

    def _is_listening(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))

    @property
    def table(self):
        return {"type": "spark", "method": "thrift", "host": "127.0.0.1", "port": self.port, "user": "tester"}

    def is_sleeping(self):
        """Whether a query is calling one of Java's methods, as the contract suite's brake does."""
        time.sleep(0.25)  # each look stops the server's threads
        with (self.folder / "log").open("rb") as log:
            log.seek(0, os.SEEK_END)
            self.process.send_signal(signal.SIGQUIT)  # Java prints every thread's stack
            stacks = b""
            while b"JNI global refs" not in stacks:
                assert self.process.poll() is None
                time.sleep(0.02)
                stacks += log.read()
        return b"CallMethodViaReflection" in stacks

    def stop(self):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


@cache
def server():
    return Server()


@contextmanager
def fresh(folder):
    yield server().table


if __name__ == "__main__":
    install()
