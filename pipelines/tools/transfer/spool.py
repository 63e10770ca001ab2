"""Holds rows between reading and loading, so that the two engines are never in use at once."""

import errno
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa

from pipelines.core.engine import Engine
from pipelines.core.errors import PipelinesError
from pipelines.core.graph import Relation
from pipelines.tools.transfer.bulk import bulk_for

_IN_MEMORY_BYTES = 32_000_000


class Spool:
    """Arrow batches in a temporary file, which are written and then read."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.rows = self.size = 0  # the size is in bytes

    def fill(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        self._file.seek(0)
        self._file.truncate()
        self.rows = 0
        with pa.ipc.new_stream(self._file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
                self.rows += batch.num_rows
        self.size = self._file.tell()

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        self._file.seek(0)
        return iter(pa.ipc.open_stream(self._file))


@contextmanager
def open_spool() -> Iterator[Spool]:
    """A spool whose file has no name, so that it is removed even if the process is killed."""
    try:
        with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
            yield Spool(file)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise PipelinesError(
            f"The rows do not fit in {tempfile.gettempdir()}, where they wait between engines. "
            "Free some space, or set TMPDIR to a larger disk."
        ) from None


@contextmanager
def kept_through_rollback(engine: Engine, table: Relation) -> Iterator[None]:
    """Reads a table within this thread's transaction, and writes it again when the block ends."""
    bulk = bulk_for(engine)
    with open_spool() as spool:
        schema = bulk.schema(table, native=True)
        spool.fill(
            schema, bulk.read(f"SELECT {bulk.listed(schema.names)} FROM {engine.render(table)}", schema)
        )
        yield
        with engine.transaction():
            engine.drop(table)
            bulk.load(table, schema, spool)
