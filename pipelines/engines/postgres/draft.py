"""Stages a table's new version on PostgreSQL, where DDL makes readers wait until its transaction ends."""

from collections.abc import Sequence
from functools import cached_property

from pipelines.core.builder import Attempt
from pipelines.core.errors import PipelinesError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.core.naming import Names, columns_named
from pipelines.core.planner import bound_views
from pipelines.engines.pgwire.engine import ServerError
from pipelines.engines.postgres.attachments import attachments_of
from pipelines.engines.postgres.dependants import (
    Definition,
    ForeignKey,
    definition_of,
    features_of,
    foreign_keys_of,
    foreign_keys_to,
    views_on,
)
from pipelines.engines.postgres.engine import PostgresEngine
from pipelines.engines.postgres.handover import Handover
from pipelines.engines.postgres.indirect import IndirectUses
from pipelines.engines.postgres.redirect import Redirect
from pipelines.engines.postgres.replacing import (
    Busy,
    drop_unread_versions,
    keyword_of,
    leave_on_a_copy,
    redefine,
    refill,
    refusal,
    savepoint,
    swap,
    with_brief_locks,
)
from pipelines.engines.postgres.unbinding import unbind_from_production
from pipelines.engines.postgres.views import views_over
from pipelines.sql.tokens import Token
from pipelines.tools.draft import Draft

_SWAP_PATIENCE_SECONDS = 3  # after this, a table that is in constant use is refilled instead
# A table with sequences, generated columns or partitions is not cloned, and is altered where it is.
_IS_PLAIN = """
SELECT relkind = 'r' AND NOT relhassubclass AND NOT relispartition AND NOT EXISTS (
  SELECT FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
  WHERE attrelid = c.oid AND (attidentity <> '' OR attgenerated <> ''
    OR pg_get_expr(adbin, adrelid) LIKE 'nextval(%%')) AS is_plain
FROM pg_class c WHERE oid = %(table)s::regclass
"""


class PostgresDraft(Draft[PostgresEngine]):
    """Rows are added to the table itself. Other changes go to a staged table, which then replaces it."""

    def __init__(self, engine: PostgresEngine, names: Names, key: str, attempt: Attempt) -> None:
        super().__init__(engine, names, key, attempt)
        self._redirect = Redirect(self)
        self._indirect = IndirectUses(engine, self.table)
        self._at_risk: set[Relation] = set()  # others' views of a table that is altered where it is
        self.handover: Handover | None = None  # set once staging has begun
        self._foreign_keys: list[ForeignKey] = []  # those taken off for the replacement

    def adapt(self, statement: str, tokens: Sequence[Token]) -> str:
        return self._redirect.adapt(statement, tokens)

    # Staging

    def before_replacing(self) -> None:
        if not self.handover and self.engine.kind(self.table):
            self.staged = self.table._replace(name=f"pipelines_next_{fingerprint(self.table)[:8]}")
            self.handover = Handover(self)
            self.handover.free_index_names()

    def before_altering(self, rows: str = "true") -> None:
        """Stages a clone, with the rows that meet a condition."""
        engine, table = self.engine, self.engine.render(self.table)
        if self.handover or not self.attempt.exists or not engine.kind(self.table):
            return
        if engine.query(_IS_PLAIN, {"table": table})[0]["is_plain"] and not features_of(engine, self.table):
            self.before_replacing()
            clone = engine.render(self.location)
            engine.execute(f"CREATE TABLE {clone} (LIKE {table} INCLUDING ALL EXCLUDING INDEXES)")
            engine.execute(f"INSERT INTO {clone} SELECT * FROM {table} WHERE {rows}")
            assert self.handover
            self.handover.give_all()
            for key in foreign_keys_of(engine, self.table):
                engine.execute(f"ALTER TABLE {clone} ADD CONSTRAINT {engine.quote(key.name)} {key.body}")
        else:
            self._at_risk |= set(views_over(engine, self.table)) - self._own_views.keys()

    def before_truncating(self) -> None:
        self.before_altering()

    def before_running(self, tokens: Sequence[Token]) -> None:
        """Swaps now if the statement would otherwise reach the old version."""
        if self.staged and self._indirect.found_in(tokens) and self.engine.kind(self.staged):
            self._replace_table(is_final=False)

    # Publishing

    def _put_in_place(self) -> None:
        is_swapped = bool(self.handover)  # readers would wait while an index is built
        for view in self._at_risk:  # dbt drops a column with CASCADE
            if not self.is_disposable(view) and not self.engine.kind(view):
                raise refusal(self.table, f"the view {view}")
        if self.staged:
            self._replace_table(is_final=True)
        elif self.handover:  # it was swapped in early, and hooks have run on it since
            self.handover.give_others()
        elif not self.attempt.exists:
            self.made = sorted(
                {*attachments_of(self.engine, self.table), *features_of(self.engine, self.table)}
            )
        for key in self._foreign_keys:
            self._restore_foreign_key(key)
        unbind_from_production(self.engine, self.names)
        if not is_swapped:
            self._index_merge_key()

    def _index_merge_key(self) -> None:
        """The index does not count as the project's own, so each later version gets it too."""
        node = self.names.graph.nodes[self.key]
        if node.incremental and node.unique_key:
            columns = self.engine.columns(self.table)
            if key := columns_named(node.unique_key, columns):
                self.engine.index(self.table, key)

    def _replace_table(self, *, is_final: bool) -> None:
        engine, kind = self.engine, keyword_of(self.engine, self.table)
        self._foreign_keys = foreign_keys_to(engine, self.table)
        old_columns, new_columns = (
            list(engine.columns(each).items()) for each in (self.table, self.location)
        )
        same_kind = kind == keyword_of(engine, self.location)
        if same_kind and kind == "MATERIALIZED VIEW":  # it can be refreshed in place, but not redefined
            same_kind = definition_of(engine, self.table).query == definition_of(engine, self.location).query
        keeps_columns = same_kind and new_columns[: len(old_columns)] == old_columns
        if pin := self._pinned_by(keeps_columns):
            if not same_kind:
                raise refusal(self.table, pin)
            return self._update_in_place(kind)
        if keeps_columns and kind == "VIEW":
            return self._update_in_place(kind)
        if is_final and self.handover:  # before any lock is taken, as an index can be slow to build
            self.handover.give_others()
        can_refill = keeps_columns and kind == "TABLE"
        try:
            with_brief_locks(engine, self.table, self._swap, _SWAP_PATIENCE_SECONDS if can_refill else None)
            self.staged = None
        except Busy:
            if not can_refill:
                raise
            self._update_in_place(kind)

    def _pinned_by(self, keeps_columns: bool) -> str | None:
        """Something that is bound to the old version and cannot be moved to the new."""
        for view in views_on(self.engine, self.table):
            if not view.can_move and (keeps_columns or view.relation not in self._own_views):
                return f"the view {view.relation}"
        others = features_of(self.engine, self.table).keys() - set(self.made or ())
        return min(others and others - features_of(self.engine, self.location).keys(), default=None)

    def _swap(self) -> None:
        self._drop_foreign_keys()
        staged = self.location
        left = swap(self.engine, self.table, staged, self._own_views.__contains__, self.is_disposable)
        self.invalidated = frozenset(self._own_views[view.relation] for view in left)

    def _update_in_place(self, kind: str) -> None:
        """Keeps the old table or view, and gives it the new one's contents and attachments."""
        engine, table, staged, handover = self.engine, self.table, self.location, self.handover
        assert handover
        new, features = attachments_of(engine, staged), features_of(engine, staged)
        if lacking := features.items() - features_of(engine, table).items():
            raise PipelinesError(
                f"{table} has to be updated in place for what depends on it, so its {min(lacking)[0]} cannot "
                "be moved there from the new version. Make that change on the table by hand, and run again."
            )
        name = engine.quote(table.name)
        new_views = [definition_of(engine, view.relation) for view in views_on(engine, staged)]
        if kind == "TABLE":
            with_brief_locks(engine, table, self._drop_foreign_keys, None)  # or a DELETE would cascade
            handover.drop_outdated_indexes(new)
            self._release_columns()
            refill(engine, table, staged)
        else:
            with_brief_locks(engine, table, lambda: self._redefine(kind), None)
            drop_unread_versions(engine)
        for view in new_views:
            engine.execute(view._replace(query=view.query.replace(staged.name, name)).statement(engine))
        engine.execute(f"DROP {kind} {engine.render(staged)}")
        handover.update_old(staged, new, features)
        self.staged = self.handover = None

    def _release_columns(self) -> None:
        """Takes the project's own views off a table that is to lose or retype a column where it is."""
        engine, table = self.engine, self.table
        if engine.columns(table).items() <= engine.columns(self.location).items():
            return
        movable = [view for view in views_on(engine, table) if view.can_move]
        if own := [view for view in movable if view.relation in self._own_views]:
            with_brief_locks(engine, table, lambda: leave_on_a_copy(engine, table, own), None)
            self.invalidated = frozenset(self._own_views[view.relation] for view in own)
        for view in movable:
            if view not in own and self.is_disposable(view.relation):
                engine.execute(f"DROP VIEW {engine.render(view.relation)}")

    def _redefine(self, kind: str) -> None:
        engine = self.engine
        if kind == "MATERIALIZED VIEW":
            engine.execute(f"REFRESH MATERIALIZED VIEW {engine.render(self.table)}")
            return
        old, new = definition_of(engine, self.table), definition_of(engine, self.location)
        options = {option.partition("=")[0]: option for option in (*old.options, *new.options)}
        view = Definition(self.table, new.query, list(options.values()))
        if problem := redefine(engine, view):
            raise refusal(self.table, f"{self._pinned_by(keeps_columns=False)}: {problem}")

    def _drop_foreign_keys(self) -> None:
        for key in self._foreign_keys:
            self.engine.execute(key.drop(self.engine))

    def _restore_foreign_key(self, key: ForeignKey) -> None:
        try:
            with savepoint(self.engine):
                self.engine.execute(key.restore(self.engine))
        except ServerError as error:
            if key.table not in map(self.names.relation, self.names.graph.downstream([self.key])):
                raise refusal(self.table, f"the foreign key {key.name} of {key.table}: {error}") from None

    @cached_property
    def _own_views(self) -> dict[Relation, str]:
        """The views of this table that the run can build again, with their keys."""
        return {self.names.relation(key): key for key in bound_views(self.names, [self.key])}
