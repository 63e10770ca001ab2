"""A running `pipelines dev`, reached as the UI reaches it."""

import json
import subprocess
import sys
import time
from http.client import HTTPConnection

import psutil

from tests.support.servers import free_port

REPOSITORY = {"repositoryLocationName": "pipelines", "repositoryName": "__repository__"}


def eventually(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return value


class DevServer:
    def __init__(self, root, *options):
        self.port = free_port()
        self.log = root / "dev.log"
        command = [sys.executable, "-m", "pipelines", "dev", "--port", str(self.port), *options]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=root, stdout=log, stderr=log)

    def __enter__(self):
        eventually(lambda: "The UI is at" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(60)
        print(self.log.read_text())

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def graphql(self, query, **variables):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps({"query": query, "variables": variables})
        connection.request("POST", "/graphql", body, {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
        connection.close()
        assert "errors" not in reply, reply
        return next(iter(reply["data"].values()))

    def runs(self):
        """Newest first."""
        runs = self.graphql("{ runsOrError { ... on Runs { results { id status tags { key value } } } } }")
        return [{**run, "tags": {tag["key"]: tag["value"] for tag in run["tags"]}} for run in runs["results"]]

    def status(self, run_id):
        return next(run["status"] for run in self.runs() if run["id"] == run_id)

    def outcome(self, run_id):
        return eventually(lambda: (s := self.status(run_id)) in ("SUCCESS", "FAILURE", "CANCELED") and s)

    def materialize(self, *keys, config=None):
        selector = {
            **REPOSITORY,
            "jobName": "__ASSET_JOB",
            "assetSelection": [{"path": k.split("/")} for k in keys],
        }
        run_config = {"ops": {"pipelines": {"config": config or {}}}}
        query = (
            "mutation($p: ExecutionParams!) { launchRun(executionParams: $p) "
            "{ __typename ... on LaunchRunSuccess { run { id } } ... on PythonError { message } } }"
        )
        launched = self.graphql(query, p={"selector": selector, "runConfigData": run_config})
        assert "run" in launched, launched
        return launched["run"]["id"]

    def switch_sensor(self, name, on):
        selector = {**REPOSITORY, "sensorName": name}
        if on:
            self.graphql(
                "mutation($s: SensorSelector!) { startSensor(sensorSelector: $s) { __typename } }", s=selector
            )
            return
        query = (
            "query($s: SensorSelector!) { sensorOrError(sensorSelector: $s) "
            "{ ... on Sensor { sensorState { id } } } }"
        )
        state = self.graphql(query, s=selector)["sensorState"]["id"]
        self.graphql("mutation($id: String!) { stopSensor(id: $id) { __typename } }", id=state)
