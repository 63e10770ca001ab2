"""One transfer, from deciding what to read to recording what was written."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import pyarrow as pa

from pipelines.core.builder import Attempt, Built, RunContext
from pipelines.core.errors import Cancelled, EngineError, PipelinesError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Node, Refresh, Relation, split_key
from pipelines.core.hints import is_large
from pipelines.core.implicit import Input, InputKind
from pipelines.tools.draft import new_draft
from pipelines.tools.transfer.bulk import HASH_LIMIT, Conflict, Published, bulk_for
from pipelines.tools.transfer.checked_read import CheckedRead
from pipelines.tools.transfer.destination import Destination, Overlap, TableSignals
from pipelines.tools.transfer.reading import Delta, Reader, Reading
from pipelines.tools.transfer.source import NoColumnsError, Shape, Source
from pipelines.tools.transfer.spool import Spool, open_spool
from pipelines.tools.transfer.state import TransferState

_PROGRESS_SECONDS = 5
_STRAY_WRITE = "written to during the transfer"  # in place of a signal, so that the next look repairs it
# An engine may fail one of two threads that create the same schema at once.
_creating_schemas = threading.Lock()

_Read = Callable[[Spool], Reading | None]


class Transfer:
    """One run of a transfer. It uses the source and the destination in turn, never both at once."""

    def __init__(self, run: RunContext, node: Node, attempt: Attempt, cancelled: threading.Event) -> None:
        self._run = run
        self._node = node
        self._attempt = attempt
        self._cancelled = cancelled
        self._config = run.workspace.config.transfers[node.key]
        reader = bulk_for(run.workspace.engine(split_key(self._config.source)[0]))
        self._writer = bulk_for(run.workspace.engine(node.engine))
        self._destination = Destination(
            self._writer, run.names.relation(node.key), run.names.state_schema(node.engine)
        )
        assert attempt.source_checks is not None
        self._expiry = partial(reader.expiry, run.names.relation(self._config.source))
        self._checked = CheckedRead(
            reader,
            run.names.relation(self._config.source),
            Relation(run.names.state_schema(reader.engine.name), f"source_{fingerprint(node.key)}"),
            attempt.source_checks,
        )
        progress = partial(self._with_progress, verb="read")
        self._source = Reader(reader, self._writer, self._config, self._checked, progress, self._is_large)
        self._is_atomic = self._writer.engine.capabilities.transactions
        self._rows_moved = 0

    def run(self) -> Built:
        if clock := self._expiry():
            self._attempt.inputs.add(clock)
        try:
            return self._copy_changes_or_all()
        except NoColumnsError:
            if not self._destination.is_table:
                raise
        return self._empty()

    def _is_large(self, rows: int) -> bool:
        return self._attempt.is_large or is_large(rows)

    def _empty(self) -> Built:
        """Removes every row, and keeps the columns."""
        destination = self._destination
        with destination.engine.transaction():
            if columns := self._writer.schema(destination.table):
                shape = Shape(columns, [])
                with destination.staged(shape, [], 0):
                    signal = self._publish(shape).signal
            else:
                self._attempt.check(None)
                signal = destination.signal()
            return self._commit(Built(signal=signal, source_signal=self._checked.signal))

    def _copy_changes_or_all(self) -> Built:
        state = None if self._attempt.full_refresh else TransferState.of(self._attempt.detail)
        with self._destination.engine.session():
            self._destination.prepare()
        with suppress(Conflict):
            if state and self._destination.has_inventory and (built := self._copy_changes(state)):
                return built
        built = self._copy(lambda spool: self._source.compared(spool, None, None, None), None)
        assert built
        return built

    def _copy_changes(self, state: TransferState) -> Built | None:
        """Tries each way to find the changes, from the cheapest."""
        if self._is_large(state.rows) and state.inventory:
            known = partial(self._source.known_changes, state=state, attempt=self._attempt)
            written = partial(self._source.written_since_bookmark, state=state)
            for read in chain[_Read]([known], self._comparisons_in_part(state), [written]):
                if built := self._copy(partial(_unless_refused, read), state):
                    return built
        if not (stored := self._destination.sums(state, is_large=self._is_large(state.rows))):
            return None
        # If a row above the watermark has an existing key, retry without the watermark.
        for watermark in dict.fromkeys((state.mark, None)):
            compared = partial(self._source.compared, state=state, stored=stored, watermark=watermark)
            if built := self._copy(compared, state):
                return built
        return None

    def _comparisons_in_part(self, state: TransferState) -> Iterator[_Read]:
        """Ways to read that leave out the unchanged ranges of a column, if those are known."""
        destination = self._destination
        try:
            # A trigger may have changed the column, which tells what the destination has in the ranges.
            if (
                not (part := self._source.changed_part(state, self._attempt))
                or destination.has_side_effects()
            ):
                return
            stored = destination.sums_within(part.within, part.key)
        except EngineError:
            return
        if part.changed.rows_outside in (None, state.rows - stored.rows):
            if part.changed.may_lag:  # the clock brings another run, even if nothing more is written
                self._attempt.inputs.add(Input(InputKind.TIME))
            for mark in dict.fromkeys((state.mark, None)):
                yield partial(
                    self._source.compared_in_part, state=state, stored=stored, watermark=mark, part=part
                )

    def _copy(self, read: _Read, state: TransferState | None) -> Built | None:
        """None means that this way of reading was not enough."""
        with open_spool() as spool:
            if not (reading := read(spool)):
                return None
            if reading.delta and state:
                return self._merge(reading, reading.delta, spool, state)
            return self._replace(reading, spool)

    def _replace(self, reading: Reading, spool: Spool) -> Built:
        source = reading.source
        destination, engine = self._destination, self._destination.engine
        self._rows_moved += spool.rows
        with engine.session():
            with _creating_schemas:
                destination.create_schemas()
            with engine.transaction():
                with destination.staged(source, self._with_progress(spool, "loaded"), spool.size):
                    if not self._attempt.full_refresh:
                        destination.check_types(source)
                    # In a transaction the table goes last, as readers may wait from then on.
                    inventory = destination.replace_inventory(source) if self._is_atomic else ""
                    signal, before, invalidated = self._publish(source)
                    if source.key and not self._is_atomic:
                        inventory = destination.inventory_signal()
                checksum, mark = source.checksum % HASH_LIMIT, source.next_watermark(None)
                state = TransferState(source.layout, signal, spool.rows, checksum, mark, inventory=inventory)
                same = signal == before == self._attempt.detail.get("signal")
                return self._commit(
                    replace(_built(state, reading, changed=not same), invalidated=invalidated)
                )

    def _publish(self, shape: Shape) -> Published:
        """Checks the staged rows, and makes them the table's only ones."""
        destination = self._destination
        if self._is_atomic:
            unrecorded = replace(self._attempt, commit=lambda built: None)  # the record needs the signal
            draft = new_draft(destination.engine, self._run.names, self._node.key, unrecorded)
            draft.made = []  # whatever is attached to the table is someone else's
            return destination.publish(shape, draft)
        self._check_preview(destination.after_replace(shape))
        dropped = self._drop_views_in_the_way()
        destination.replace(shape)
        destination.replace_inventory(shape)
        return Published(destination.verified_signal() or _STRAY_WRITE, None, dropped)

    def _merge(self, reading: Reading, delta: Delta, spool: Spool, state: TransferState) -> Built | None:
        """Raises Conflict if the table or its inventory is not as the last run left it."""
        destination, source, written = self._destination, reading.source, None
        destination.within = delta.within
        gone, gone_checksum = (delta.before.rows, delta.before.checksum) if delta.before else (0, 0)
        # In a snapshot, the signals include no write that someone else commits meanwhile.
        with self._writer.snapshot(destination.table), ExitStack() as stack:
            # A signal that is worked out from the written rows alone leaves any other write to show later.
            by_sums = self._is_large(state.rows) and self._is_atomic and not destination.has_side_effects()
            signals = self._signals_before(state, by_sums=by_sums)
            self._rows_moved += spool.rows
            overlap = Overlap()
            if self._is_large(state.rows):
                destination.index(source.key)
            if spool.rows or gone:
                stack.enter_context(
                    destination.staged(source, self._with_progress(spool, "loaded"), spool.size)
                )
                overlap = destination.overlap(source, delta.buckets, with_checksum=not delta.before)
            if delta.by_cursor and overlap.known:
                # It may be a duplicate, not an update. If it is then deleted, only checksums would tell.
                if self._config.append_only:
                    return None
                reading = reading._replace(bookmark="")
            if not delta.before:
                gone, gone_checksum = overlap.known, overlap.checksum
            elif overlap.outside:
                return None
            rows = state.rows - gone + spool.rows
            if delta.source_rows not in (None, rows):
                return None
            emptied = delta.buckets if gone != overlap.known else None
            if emptied is not None or overlap.identical < spool.rows:
                write = partial(self._write_changes, source, emptied, has_updates=bool(overlap.known))
                if by_sums:
                    written = destination.signals_after(write, source, emptied, signals)
                else:
                    write()
                    signal = destination.signal() if self._is_atomic else destination.verified_signal()
                    written = TableSignals(signal or _STRAY_WRITE, destination.inventory_signal())
            stack.close()
            if self._is_atomic or not written:
                self._attempt.check(None)
            state = replace(
                state,
                signal=(written or signals).table,
                rows=rows,
                checksum=(state.checksum - gone_checksum + source.checksum) % HASH_LIMIT,
                mark=source.next_watermark(state.mark),
                inventory=(written or signals).inventory,
            )
            return self._commit(_built(state, reading, changed=bool(written)))

    def _signals_before(self, state: TransferState, *, by_sums: bool) -> TableSignals:
        """Reads those that no later look would, and that this run's own first look has not."""
        destination, table, inventory = self._destination, state.signal, state.inventory
        is_quick = by_sums and self._attempt.is_quick
        if not (is_quick and inventory):
            inventory = destination.inventory_signal()
        if not by_sums or (self._config.append_only and not is_quick):
            table = destination.signal()
        if state.inventory not in ("", inventory) or state.signal != table:
            raise Conflict(f"Something else wrote to {destination.table} or its inventory.")
        return TableSignals(table, inventory)

    def _write_changes(self, source: Source, emptied: pa.Array | None, *, has_updates: bool) -> None:
        destination = self._destination
        if not self._is_atomic:
            self._check_preview(destination.after_merge(source, emptied))
            if destination.signal() != self._attempt.detail["signal"]:
                raise Conflict(f"Something else wrote to {destination.table}.")
        if has_updates or emptied is not None:
            destination.merge(source, emptied)
        else:
            destination.append(source)

    def _check_preview(self, rows: str) -> None:
        """Without transactions, the new rows are checked as a query, before they are written."""
        if self._attempt.has_checks:
            with self._destination.previewed(rows) as preview:
                self._attempt.check(preview)
        else:
            self._attempt.check(None)

    def _commit(self, built: Built) -> Built:
        built = replace(built, metadata={**built.metadata, "rows_moved": self._rows_moved})
        if self._is_atomic:
            self._attempt.commit(built)
        return built

    def _drop_views_in_the_way(self) -> frozenset[str]:
        views, names = self._destination.views_in_the_way(), self._run.names
        if not views:
            return frozenset()
        ours = {
            names.relation(key): key
            for key in names.graph.downstream([self._node.key]) - names.deferred
            if (node := names.graph.nodes[key]).engine == self._node.engine
            and (node.refresh is Refresh.LIVE or node.kind == "materialized_view")
        }
        if others := [str(view) for view in views if view not in ours]:
            raise PipelinesError(
                f"The source's columns have changed, and {', '.join(others)} would have to be dropped for "
                "the table to follow, so nothing was written. Change or drop them, and run again."
            )
        for view in views:
            self._destination.engine.drop(view)
        return frozenset(ours[view] for view in views)

    def _with_progress(self, batches: Iterable[pa.RecordBatch], verb: str) -> Iterator[pa.RecordBatch]:
        rows, logged_at = 0, time.monotonic()
        for batch in batches:
            if self._cancelled.is_set():
                raise Cancelled
            yield batch
            rows += batch.num_rows
            if time.monotonic() - logged_at > _PROGRESS_SECONDS:
                self._run.log(f"{self._node.key}: {rows:,} rows {verb}")
                logged_at = time.monotonic()


def _unless_refused(read: _Read, spool: Spool) -> Reading | None:
    """A value may have outgrown its column's last type. A full comparison fits it again, or reports it."""
    with suppress(EngineError):
        return read(spool)
    return None


def _built(state: TransferState, reading: Reading, *, changed: bool) -> Built:
    state = replace(state, bookmark=reading.bookmark, decimals=reading.source.decimals)
    return Built(
        changed,
        from_scratch=True,  # even a merge leaves the same rows as a whole copy would
        detail=state.as_detail(),
        metadata={"row_count": state.rows},
        signal=state.signal,
        source_signal=reading.signal,
        estimated=not reading.signal,
    )
