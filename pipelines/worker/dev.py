"""Everything that `pipelines dev` runs, started and stopped together."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlencode

import yaml
from dagster import DagsterInstance
from filelock import FileLock, Timeout

from pipelines.assets.instance import LOCATION, LOCATION_MODULE, local_home, open_instance
from pipelines.assets.schedules import build_schedules
from pipelines.assets.specs import asset_spec
from pipelines.core.errors import PipelinesError, UsageError
from pipelines.execution.feeders import feeder_of, run_feeder
from pipelines.sensors.heartbeat import ALWAYS_WITH_WORKER, beat
from pipelines.worker.history import prune
from pipelines.worker.supervisor import Supervisor
from pipelines.workspace import Workspace

_HOST = "127.0.0.1"
_PROCESSES = 4
_MOST_ASSETS_TO_SHOW = 100
_PRUNE_SECONDS = 10
_RELOAD = f'mutation {{ reloadRepositoryLocation(repositoryLocationName: "{LOCATION}") {{ __typename }} }}'


class DevServer:
    """Dagster's UI and daemon, the worker, and the streams' feeders."""

    def __init__(self, workspace: Workspace, port: int, keep_runs: int, say: Callable[[str], None]) -> None:
        self._workspace = workspace
        self._config = workspace.config
        self._port = port
        self._keep_runs = keep_runs
        self._say = say
        self._own_instance = not os.environ.get("DAGSTER_HOME")
        self._home = local_home(self._config)

    def run(self, open_browser: bool) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the supervisor takes over
        build_schedules(self._workspace)  # loads every project, so that bad input is reported here
        fed = [key for key in self._config.streams if feeder_of(self._workspace, key)]
        with ExitStack() as stack:
            stack.enter_context(self._only_instance())
            instance = stack.enter_context(open_instance(self._config))
            if self._own_instance:
                beat(instance, LOCATION, None)  # any earlier worker is dead, as it would hold the lock
            supervisor = Supervisor(
                self._workspace, instance, LOCATION, processes=_PROCESSES, say=self._say, on_edit=self._reload
            )
            stack.callback(supervisor.resign)  # after Dagster stops, or its sensors would start runs
            dagster = stack.enter_context(self._start_dagster())  # on exit, closes its input and waits
            for key in fed:
                feeder = multiprocessing.get_context("spawn").Process(
                    target=run_feeder, args=(self._config.file, self._config.env, key)
                )
                feeder.start()
                stack.callback(feeder.join)
                stack.callback(feeder.terminate)
            arguments = (supervisor, dagster, instance, open_browser)
            threading.Thread(target=self._monitor, args=arguments, daemon=True).start()
            supervisor.run()
            if dagster.poll() is not None:
                raise PipelinesError("Dagster stopped by itself. Its messages above say why.")
            self._say("Stopping.")

    @contextmanager
    def _only_instance(self) -> Iterator[None]:
        self._home.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._home / "dev.lock").acquire(blocking=False)
        except Timeout:
            raise UsageError(
                f"`pipelines dev` is already running for {self._config.file}. Stop it first."
            ) from None
        with lock:
            try:
                socket.create_server((_HOST, self._port)).close()
            except OSError as error:
                raise UsageError(
                    f"Port {self._port}: {os.strerror(error.errno or 0)}. Choose another with --port."
                ) from None
            yield

    def _start_dagster(self) -> subprocess.Popen[bytes]:
        location = {"module_name": LOCATION_MODULE, "location_name": LOCATION}
        workspace_file = self._home / "workspace.yaml"
        workspace_file.write_text(yaml.safe_dump({"load_from": [{"python_module": location}]}))
        variables = {**os.environ, "PIPELINES_CONFIG": str(self._config.file), "PYTHONWARNINGS": "ignore"}
        variables[ALWAYS_WITH_WORKER] = "1"
        if self._own_instance:
            variables["DAGSTER_HOME"] = str(self._home)
        options = {"host": _HOST, "port": self._port, "workspace": workspace_file}
        options |= {"log-level": "error", "code-server-log-level": "error"}
        # The guard stops Dagster when its input closes, so even SIGKILL to this process stops it all.
        command = [sys.executable, "-m", "dagster", "dev", *(f"--{name}={v}" for name, v in options.items())]
        return subprocess.Popen(
            [sys.executable, "-m", "pipelines.worker.guard", *command],
            cwd=self._home,
            env=variables,
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def _monitor(
        self,
        supervisor: Supervisor,
        dagster: subprocess.Popen[bytes],
        instance: DagsterInstance,
        browse: bool,
    ) -> None:
        is_up, pruned_at = False, time.monotonic()
        while not supervisor.stopped.wait(0.5):
            if dagster.poll() is not None:
                supervisor.stopped.set()
            elif not is_up and (is_up := self._graphql("{ version }")):
                url = f"http://{_HOST}:{self._port}"
                self._say(f"The UI is at {url}. Ctrl-C stops it.")
                if browse:
                    threading.Thread(
                        target=webbrowser.open, args=(url + self._graph_page(),), daemon=True
                    ).start()
            elif self._own_instance and time.monotonic() - pruned_at > _PRUNE_SECONDS:
                prune(instance, supervisor.live.loaded.graph, self._keep_runs)
                pruned_at = time.monotonic()

    def _graph_page(self) -> str:
        """The lineage page, with its groups opened unless that would be too much to take in."""
        graph = self._workspace.graph
        nodes = graph.nodes.values() if len(graph.nodes) <= _MOST_ASSETS_TO_SHOW else ()
        groups = {f"global@global:{asset_spec(self._config, graph, node).group_name}" for node in nodes}
        return f"/asset-groups?{urlencode({'expanded': ','.join(sorted(groups))})}"

    def _reload(self) -> None:
        """Has the UI show the edited graph. Runs do not wait for it."""
        threading.Thread(target=self._graphql, args=(_RELOAD,), daemon=True).start()

    def _graphql(self, query: str) -> bool:
        connection = HTTPConnection(_HOST, self._port, timeout=300)
        try:
            connection.request(
                "POST", "/graphql", json.dumps({"query": query}), {"Content-Type": "application/json"}
            )
            return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
        finally:
            connection.close()
