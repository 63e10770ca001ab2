"""Lets a run find the jobs of an earlier build that died or failed, and learn whether its write landed.

A build's job ids are a token and a serial number, and the token is stored before the build begins. Jobs are
then found by id, because the role BigQuery Job User may not list them.
"""

import itertools
import re
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from google.api_core.exceptions import Forbidden, NotFound

from pipelines.core.graph import Relation
from pipelines.engines.bigquery.api import Api
from pipelines.engines.bigquery.catalog import Catalog
from pipelines.engines.bigquery.jobs import Job, Jobs

_WRITE_LABEL = "pipelines_write"
_LAST, _INSIDE = "last", "inside"  # its values, which say where the write is among the job's statements
# What marks a statement as one of our appends, and not one of the project's own operations.
_OUR_APPEND = re.compile(r"\b(AS\s+DATAFORM_SOURCE|pipelines_new_rows)\b", re.IGNORECASE)
_MOST_UNUSED_IDS = 2  # in a row; a dry run or a refused request takes an id, and leaves no job


class Builds:
    """Names and labels the jobs that each thread starts while it builds a table."""

    def __init__(self, api: Api, catalog: Catalog, jobs: Jobs) -> None:
        self._api = api
        self._catalog = catalog
        self._jobs = jobs
        self._prefixes: dict[Relation, Iterator[str]] = {}
        self._thread = threading.local()
        # The text of each earlier write that `settle` found to have passed.
        self.finished_sql: dict[Relation, str] = {}

    def new_token(self, relation: Relation) -> str:
        """For the next build of `relation`, with all its windows. It names the project that has the jobs."""
        token = uuid.uuid4().hex
        self._prefixes[relation] = _prefixes(token)
        return f"{token}@{self._api.client.project}"

    @contextmanager
    def building(self, relation: Relation) -> Iterator[None]:
        self._thread.prefixes = self._prefixes.get(relation) or _prefixes(uuid.uuid4().hex)
        self.finished_sql.pop(relation, None)
        try:
            yield
        finally:
            self._thread.prefixes = None

    @contextmanager
    def writing(self, *, goes_on: bool = False) -> Iterator[None]:
        """Surrounds the job that changes what readers see. If it `goes_on`, it may fail after that."""
        self._thread.write = _INSIDE if goes_on else _LAST
        try:
            yield
        finally:
            self._thread.write = None

    @property
    def labels(self) -> dict[str, str]:
        return {_WRITE_LABEL: place} if (place := getattr(self._thread, "write", None)) else {}

    def next_prefix(self) -> str | None:
        """The start of the next job's id, if this thread is building."""
        prefixes = getattr(self._thread, "prefixes", None)
        return next(prefixes) if prefixes else None

    def settle(self, relation: Relation, token: str) -> bool:
        """Waits for a build's jobs. Returns False if its write surely did not land."""
        try:
            writes = [job for job in self._ended_jobs(relation, token) if _WRITE_LABEL in job.labels]
            if writes and not writes[-1].error_result:
                self.finished_sql[relation] = getattr(writes[-1], "query", "")
                return True
            return any(self._wrote_before_failing(job, relation) for job in writes)
        except Forbidden:  # another account's jobs, or a script's statements, may be closed to us
            return True

    def _ended_jobs(self, relation: Relation, token: str) -> Iterator[Job]:
        token, _, project = token.partition("@")
        where = {"project": project, "location": self._catalog.location(relation.schema, relation.database)}
        missing = 0
        for prefix in _prefixes(token):
            tries = 0
            with suppress(NotFound):
                while True:
                    job = self._api.call(self._api.client.get_job, f"{prefix}_{tries}", **where)
                    yield self._jobs.wait(job)
                    tries += 1
            if (missing := 0 if tries else missing + 1) > _MOST_UNUSED_IDS:
                return

    def _wrote_before_failing(self, job: Job, relation: Relation) -> bool:
        """Whether a script's write passed and a later statement failed. It needs the right to list jobs."""
        if job.labels[_WRITE_LABEL] == _LAST or getattr(job, "statement_type", None) != "SCRIPT":
            return False
        statements = self._api.call(self._api.client.list_jobs, job.project, parent_job=job.job_id)
        passed = [each for each in statements if not each.error_result and hasattr(each, "statement_type")]
        committed = [each.transaction_info for each in passed if each.statement_type == "COMMIT_TRANSACTION"]
        table = self._catalog.reference(relation)
        return any(
            (each.ddl_target_table == table and each.statement_type == "CREATE_TABLE_AS_SELECT")
            or (each.statement_type in ("INSERT", "MERGE") and _OUR_APPEND.search(each.query))
            for each in passed
            if each.transaction_info in (None, *committed)
        )


def _prefixes(token: str) -> Iterator[str]:
    return map(f"pipelines_{token}_{{}}".format, itertools.count())  # threads cannot share a generator
