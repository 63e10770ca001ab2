"""fakesnow, a stand-in for Snowflake over DuckDB. It has its own environment, for its version of sqlglot.

`python -m tests.support.servers.snowflake` installs it ahead of time.
"""

import atexit
import os
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from tests.support.servers import require_adapter, tool_environment

PARAMETER = ":{}"
REQUIREMENTS = ("fakesnow[server]==0.12.1", "snowflake-connector-python==4.8.1", "duckdb==2.0.1")


def install():
    return tool_environment("fakesnow", REQUIREMENTS)


@cache
def port():
    require_adapter("snowflake")
    # The connector sends telemetry only to a server that asks for it, and this one does not.
    os.environ["SNOWFLAKE_DISABLE_PLATFORM_DETECTION"] = "true"
    launcher = Path(__file__).with_name("snowflake_launcher.py")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen(
            [install(), "-I", launcher, str(listener.fileno())],
            pass_fds=[listener.fileno()],
            cwd=tempfile.gettempdir(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        atexit.register(process.kill)
        return listener.getsockname()[1]


@contextmanager
def fresh(folder):
    login = {"account": "fake", "user": "tester", "password": "pw-for-fakesnow"}
    endpoint = {"host": "127.0.0.1", "port": port(), "protocol": "http"}
    offline = {"insecure_mode": True, "platform_detection_timeout_seconds": 0}  # no OCSP, no cloud's metadata
    yield {"type": "snowflake", **login, **endpoint, **offline, "database": f"db_{uuid.uuid4().hex[:8]}"}


if __name__ == "__main__":
    install()
