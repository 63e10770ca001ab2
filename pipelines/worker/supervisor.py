"""The worker service: triggers for the streams, runs from the launcher, and a heartbeat."""

import signal
import threading
import time
import uuid
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial

from dagster import DagsterInstance, DagsterRunStatus

from pipelines.assets.instance import LOCATION_MODULE
from pipelines.core.errors import PipelinesError
from pipelines.core.graph import Step, split_key
from pipelines.core.naming import Names
from pipelines.dagster_internals.runs import ask_to_cancel, module_origin, runs_with_status
from pipelines.dagster_internals.sensors import InstigatorState, running_sensors
from pipelines.dagster_internals.status import record_failed_run
from pipelines.execution.executor import names_for
from pipelines.files import files_stamp
from pipelines.sensors.heartbeat import BEAT_SECONDS, beat, live_worker, note_problem, offered_sensors
from pipelines.sensors.in_flight import busy_steps
from pipelines.sensors.pacing import Budget
from pipelines.sensors.run_requests import REASON_TAG
from pipelines.sensors.staleness import LOOK_SECONDS, PausedStreams
from pipelines.sensors.watch import Decision, StreamWatch, sensor_names
from pipelines.worker.history import end_abandoned_runs, end_dead_run, worker_of
from pipelines.worker.lookout import Lookout
from pipelines.worker.pool import WarmPool
from pipelines.worker.tracing import BackgroundTracer
from pipelines.worker.trigger import StreamTrigger
from pipelines.worker.warm_process import Outcome, Task, Trigger
from pipelines.workspace import LiveWorkspace, Workspace

_POLL_SECONDS = 0.4
_FILES_SECONDS = 1
_SHUTDOWN_SECONDS = 5


class Supervisor:
    """Runs a trigger for each stream, and hands their runs and the launcher's to the warm pool."""

    def __init__(
        self,
        workspace: Workspace,
        instance: DagsterInstance,
        location: str,
        *,
        processes: int,
        say: Callable[[str], None],
        on_edit: Callable[[], None] = lambda: None,
    ) -> None:
        self.live = LiveWorkspace(workspace)
        self.stopped = threading.Event()
        self._instance = instance
        self._location = location
        self._say = say
        self._on_edit = on_edit
        self._id = uuid.uuid4().hex[:12]
        self._pool = WarmPool(workspace.config, processes, self._finished)
        self._sensors: dict[str, InstigatorState] = {}  # those switched on, by stream
        self._sensor_polls = Budget(share=0.003, most=0.02)
        self._triggers: dict[str, StreamTrigger] = {}
        self._lookouts: dict[str, Lookout] = {}  # by engine
        self._tasks: dict[str, tuple[Task, Future[Outcome | None]]] = {}  # by run id
        self._lock = threading.Lock()
        self._leading = False
        self._broken_at: object = None  # the state of the files, while they do not load
        self._problem: str | None = None  # what the UI was last told of that; empty if they load
        self._check_files = threading.Event()
        self._paused = PausedStreams()
        self._tracer = BackgroundTracer(instance)

    def run(self) -> None:
        """Returns after SIGINT or SIGTERM, or once `stopped` is set."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: self.stopped.set())
        tasks = [
            (self._beat, self.stopped, BEAT_SECONDS),
            (self._poll_instance, self.stopped, _POLL_SECONDS),
            (self._follow_files, self._check_files, _FILES_SECONDS),
            (self._judge_paused_streams, self.stopped, LOOK_SECONDS),
            (self._trace_lineage, self.stopped, _FILES_SECONDS),
        ]
        threads = [threading.Thread(target=self._repeat, args=task, daemon=True) for task in tasks]
        for thread in threads:
            thread.start()
        try:
            while not self.stopped.is_set():
                self._pool.poll(_POLL_SECONDS)
        finally:
            self.stopped.set()
            for trigger in list(self._triggers.values()):
                trigger.stop()
            for lookout in list(self._lookouts.values()):
                lookout.stopped.set()
            for run_id in list(self._tasks):
                if (run := self._instance.get_run_by_id(run_id)) and not run.is_finished:
                    ask_to_cancel(self._instance, run, "The worker is stopping.")
                self._pool.interrupt(run_id)
            self._pool.close(_SHUTDOWN_SECONDS)
            for thread in threads:
                thread.join(_SHUTDOWN_SECONDS)

    def resign(self) -> None:
        """Lets sensors and the launcher do without the worker at once, not when its heartbeat lapses."""
        if self._leading:
            beat(self._instance, self._location, None)

    def _repeat(self, task: Callable[[], None], wake: threading.Event, seconds: float) -> None:
        """Runs `task` every so many seconds, or sooner if `wake` is set."""
        while not self.stopped.is_set():
            try:
                task()
            except Exception as error:  # such as the instance's database restarting
                self._say(f"The worker will try again after: {error!r}")
                time.sleep(BEAT_SECONDS)
            wake.wait(seconds)

    def _beat(self) -> None:
        other = live_worker(self._instance, self._location)
        self._leading = other in (None, self._id)  # a second worker stands by until the first is gone
        if self._leading:
            beat(self._instance, self._location, self._id)
            end_abandoned_runs(self._instance, self._location, self._id)

    def _poll_sensors(self) -> None:
        """Learns which are on. Dagster gives them all at once, so the more there are, the less often."""
        if self._leading and self._sensor_polls.is_spent:
            return
        started = time.thread_time()
        running = running_sensors(self._instance, self._location) if self._leading else {}
        self._sensor_polls.spend(time.thread_time() - started)
        names = sensor_names(self.live.loaded.config)
        offered = offered_sensors(self._instance, self._location, running.keys() & names.values())
        self._sensors = {key: running[name] for key, name in names.items() if name in offered}
        for key in names.keys() - self._triggers.keys():
            if (engine := split_key(key)[0]) not in self._lookouts:
                self._lookouts[engine] = Lookout(engine)
                self._lookouts[engine].start()
            workspace, lookout = partial(self._workspace_for, key), self._lookouts[engine]
            self._triggers[key] = StreamTrigger(key, workspace, lookout, self._decide, self._run, self._say)
            self._triggers[key].start()

    def _poll_instance(self) -> None:
        """Learns which runs the launcher has handed over or cancelled."""
        self._poll_sensors()
        known = set(self._tasks)  # from before the query, so a run that ends meanwhile is not taken twice
        statuses = [DagsterRunStatus.STARTING, DagsterRunStatus.CANCELING]
        for run in runs_with_status(self._instance, statuses):
            if worker_of(run) != self._id:
                continue
            if run.run_id not in known and run.status is DagsterRunStatus.CANCELING:
                end_dead_run(self._instance, run)
            elif run.status is DagsterRunStatus.CANCELING:
                self._pool.interrupt(run.run_id)
            elif run.run_id not in known:
                self._submit(Task(run.run_id))

    def _follow_files(self) -> None:
        self._check_files.clear()
        before = self.live.loaded
        if self._broken_at and self._broken_at == self._files_state():
            return
        try:
            state = self._files_state() if self._broken_at else True
            changed = self.live.current() is not before or self._broken_at
        except PipelinesError as error:
            if state is not True:  # report it on the second failure, once the files' state is known
                self._show_problem(f"Nothing will be built until this is fixed. {error}")
            self._broken_at = state
            return
        self._broken_at = None
        self._show_problem("")
        if changed:
            self._say("Loaded the edited files.")
            self._on_edit()

    def _show_problem(self, problem: str) -> None:
        """Each new error is one failed run. The sensors' ticks repeat it for as long as it lasts."""
        if problem:
            self._say(problem)
        if self._leading and problem != self._problem:
            note_problem(self._instance, self._location, problem)
            self._problem = problem
            if problem:
                origin = module_origin(LOCATION_MODULE, self._location)
                record_failed_run(self._instance, origin, "load_projects", {REASON_TAG: problem}, problem)

    def _judge_paused_streams(self) -> None:
        if self._leading:  # a promise of freshness shows a stream that cannot be read as a failed check
            self._paused.look(self._instance, self._location, self.live.loaded)

    def _trace_lineage(self) -> None:
        if self._leading and self._pool.is_warm and not self._broken_at:
            self._tracer.poll(self.live.loaded)

    def _files_state(self) -> object:
        config = self.live.loaded.config
        folders = [project.path for project in config.projects.values()]
        folders += [config.root / config.definitions.split(".")[0]] if config.definitions else []
        stamps = [files_stamp(folder) for folder in folders if folder.is_dir()]
        modules = [file.read_bytes() for file in sorted(config.root.glob("*.py")) if config.definitions]
        return config.file.exists() and config.file.read_bytes(), stamps, modules

    def _workspace_for(self, key: str) -> Workspace | None:
        may_run = key in self._sensors and not self._broken_at and self._pool.is_warm
        return self.live.loaded if may_run else None

    def _submitted_ids(self) -> set[str]:
        return {
            step
            for task, _ in list(self._tasks.values())
            if task.trigger
            for step in task.trigger.request.ids
        }

    def _decide(self, watch: StreamWatch) -> Decision:
        def busy(names: Names, steps: Collection[Step]) -> set[Step]:
            submitted = self._submitted_ids()
            others = busy_steps(self._instance, watch.workspace, names, steps)
            return others | {step for step in steps if step.id in submitted}

        return watch.decide(busy)

    def _run(self, watch: StreamWatch, decision: Decision) -> bool | None:
        """Runs what the stream calls for. Returns None if nothing, or else whether its end was recorded."""
        workspace, request, sensor = watch.workspace, decision.request, self._sensors.get(watch.key)
        if request is None or sensor is None:
            return None
        names_for(workspace, request)  # raises a refusal here, so that it starts no run
        with self._lock:
            if self.stopped.is_set() or request.ids & self._submitted_ids():
                return None
            trigger = Trigger(
                request, sensor, workspace.graph.hash, self._id, decision.reason, decision.forecast
            )
            done = self._submit(Task(str(uuid.uuid4()), trigger))
        outcome = done.result()
        if outcome and outcome.stale:
            self._check_files.set()
            time.sleep(_POLL_SECONDS)
            return None
        return outcome is not None and outcome.recorded

    def _submit(self, task: Task) -> Future[Outcome | None]:
        done: Future[Outcome | None] = Future()
        self._tasks[task.run_id] = task, done
        self._pool.submit(task)
        return done

    def _finished(self, task: Task, outcome: Outcome | None) -> None:
        label = f"{task.trigger.sensor.name if task.trigger else 'run'} {task.run_id[:8]}"
        try:
            if outcome is None:
                self._say(f"{label}: stopped before its end.")
                end_dead_run(self._instance, self._instance.get_run_by_id(task.run_id))
            elif not outcome.stale:
                self._say(f"{label}: {'' if outcome.ok else 'FAILED. '}{outcome.summary}")
        finally:
            self._tasks.pop(task.run_id)[1].set_result(outcome)
