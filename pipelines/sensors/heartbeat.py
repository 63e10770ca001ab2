"""How a warm worker tells the sensors and the launcher that it is alive."""

import json
import time
from collections.abc import Collection

from dagster import DagsterInstance

from pipelines.dagster_internals.sensors import store_value, stored_value, stored_values

WORKER_TAG = "pipelines/worker"
ALWAYS_WITH_WORKER = "PIPELINES_ALWAYS_WITH_WORKER"  # a variable that `dev` sets for its code location
BEAT_SECONDS = 2
_DEAD_AFTER_SECONDS = 15
_PREFIX = "pipelines/worker/"  # of the stored value's name, which ends with the code location
_PROBLEM_PREFIX = "pipelines/problem/"


def beat(instance: DagsterInstance, location: str, worker: str | None) -> None:
    """With no `worker`, announces that it has stopped."""
    store_value(instance, _PREFIX + location, json.dumps([worker, time.time()]))


def note_problem(instance: DagsterInstance, location: str, problem: str) -> None:
    """Says why the worker can build nothing. An empty text says that it can."""
    store_value(instance, _PROBLEM_PREFIX + location, problem)


def worker_problem(instance: DagsterInstance, location: str | None) -> str | None:
    return stored_value(instance, _PROBLEM_PREFIX + (location or ""))


def live_worker(instance: DagsterInstance, location: str | None) -> str | None:
    worker, at = json.loads(stored_value(instance, _PREFIX + (location or "")) or "[null, 0]")
    return worker if time.time() - at < _DEAD_AFTER_SECONDS else None


def offer_to_worker(instance: DagsterInstance, location: str | None, sensor: str, is_offered: bool) -> None:
    """The worker knows only pipelines.toml, so each sensor says whether that is enough for its runs."""
    name, value = f"{_PREFIX}{location or ''}/{sensor}", json.dumps(is_offered)
    if stored_value(instance, name) != value:
        store_value(instance, name, value)


def offered_sensors(instance: DagsterInstance, location: str, sensors: Collection[str]) -> set[str]:
    names = {f"{_PREFIX}{location}/{sensor}": sensor for sensor in sensors}
    return {names[name] for name, value in stored_values(instance, set(names)).items() if json.loads(value)}
