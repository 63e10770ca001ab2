"""A real Trino from conda-forge, on loopback, with Iceberg tables in a local folder. It needs micromamba.

`python -m tests.support.servers.trino` installs it ahead of time.
"""

import atexit
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from tests.support.servers import TOOLS, free_port, require_adapter, unavailable

PARAMETER = ":{}"


def install():
    """Returns the environment's folder, which has Java too."""
    if not (home := TOOLS / "trino").exists():
        if not shutil.which("micromamba"):
            unavailable("Trino is installed with micromamba, which is not on PATH.")
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run(["micromamba", "create", "-qy", "-p", home, *channel, "trino-server=434"], check=True)
    return home


def _write_properties(file, values):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{name}={value}\n" for name, value in values.items()))


@cache
def port():
    require_adapter("trino")
    home, number = install(), free_port()
    server, folder = home / "opt/trino-server", Path(tempfile.mkdtemp(prefix="pipelines-trino-"))
    settings = {
        "node.environment": "test",
        "node.bind-ip": "127.0.0.1",
        "node.internal-address": "127.0.0.1",
        "http-server.http.port": number,
        "discovery.uri": f"http://127.0.0.1:{number}",
        "web-ui.enabled": "false",
        "query.client.timeout": "20s",  # after which a killed run's query is ended
    }
    lake = {"iceberg.catalog.type": "TESTING_FILE_METASTORE", "hive.metastore.catalog.dir": folder / "lake"}
    _write_properties(folder / "etc/config.properties", settings)
    _write_properties(folder / "etc/catalog/lake.properties", {"connector.name": "iceberg", **lake})
    _write_properties(folder / "etc/catalog/blackhole.properties", {"connector.name": "blackhole"})
    (folder / "plugin").mkdir()
    for name in ("iceberg", "blackhole"):
        (folder / "plugin" / name).symlink_to(server / "plugin" / name)
    options = ["-Xmx3g", "-XX:+UseG1GC", "-XX:TieredStopAtLevel=1", "-Djdk.attach.allowAttachSelf=true"]
    program = ["-Dconfig=etc/config.properties", "-cp", server / "lib/*", "io.trino.server.TrinoServer"]
    with (log := folder / "log").open("w") as output:
        process = subprocess.Popen(
            [home / "bin/java", *options, *program], cwd=folder, stdout=output, stderr=output
        )
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    atexit.register(process.kill)
    while "SERVER STARTED" not in log.read_text():
        assert process.poll() is None, f"Trino did not start:\n{log.read_text()}"
        time.sleep(0.5)
    return number


@contextmanager
def fresh(folder):
    login = {"method": "none", "user": "tester", "database": "lake", "timezone": "UTC"}
    yield {"type": "trino", "host": "127.0.0.1", "port": port(), **login}


if __name__ == "__main__":
    install()
