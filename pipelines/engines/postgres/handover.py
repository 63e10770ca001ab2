"""Hands a table's indexes, grants and comments from its old version to its new one."""

from collections.abc import Collection, Iterable

from psycopg2 import errorcodes

from pipelines.core.graph import Relation
from pipelines.engines.pgwire.engine import ServerError
from pipelines.engines.postgres.attachments import Attachment, attachments_of, list_attachments
from pipelines.engines.postgres.dependants import Part, features_of, parts_of
from pipelines.engines.postgres.replacing import keyword_of, savepoint
from pipelines.tools.draft import Draft


class Handover:
    """Lasts from the staging of a new version to its publishing, and updates the draft's `made`."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._engine, self._table = draft.engine, draft.table
        self._old = list_attachments(self._engine, self._table)  # two indexes may have one identity
        self._old_indexes = [each for each in self._old if each.has_index]
        self._set_aside: list[Part] = []
        self._is_done = False  # the new version has been given all that it should keep

    def free_index_names(self) -> None:
        """The new version's indexes may want them."""
        for index in self._old_indexes:
            self._rename_index(index.name, _spare_name(index))

    def free_name(self, kind: str, name: str) -> None:
        """Renames the old version's partition or statistics object of this name, if it has one."""
        for part in parts_of(self._engine, self._table):
            if (part.kind, part.name) == (kind, name):
                part.set_aside(self._engine)
                self._set_aside.append(part)

    def give_all(self) -> None:
        """For a clone, which starts with all that the old version has."""
        self._attach(self._draft.location, self._old)
        self._is_done = True

    def give_others(self) -> None:
        """Gives the new version what others had put on the old one."""
        if self._is_done:
            return
        location = self._draft.location
        new = attachments_of(self._engine, location)
        names = {each.name for each in list_attachments(self._engine, location) if each.has_index}
        outdated = self._outdated(new)
        lacking = [each for each in self._old if each.identity not in new and each not in outdated]
        self._draft.made, self._is_done = sorted({*new, *features_of(self._engine, location)}), True
        self._attach(location, [each for each in lacking if not (each.has_index and each.name in names)])

    # When the old version stays, and takes the new one's contents

    def drop_outdated_indexes(self, new: Collection[str]) -> None:
        """A unique one may not hold for the new rows."""
        for index in self._outdated(new):
            if index.has_index:
                spare = index._replace(name=_spare_name(index))
                self._engine.execute(spare.drop(self._engine, self._table, "TABLE"))

    def update_old(self, staged: Relation, new: dict[str, Attachment], features: Collection[str]) -> None:
        """Gives the old version its names back, and the attachments that `staged` had when it was dropped."""
        engine, table, kind = self._engine, self._table, keyword_of(self._engine, self._table)
        for part in self._set_aside:
            part.put_back(engine)
        for index in self._old_indexes:
            self._rename_index(_spare_name(index), index.name)
        self._run_if_columns_exist(each.drop(engine, table, kind) for each in self._outdated(new))
        known = {each.identity for each in self._old}
        added = [each for each in new.values() if each.identity not in known or each.kind == "comment"]
        self._attach(
            table, [each._replace(name=each.name.replace(staged.name, table.name)) for each in added]
        )
        if not self._is_done:
            self._draft.made = sorted({*new, *features})

    def _outdated(self, new: Collection[str]) -> list[Attachment]:
        """What an earlier build put on the old version, and this one has not put on the new."""
        lacking = (each for each in self._old if each.identity not in new)
        return [each for each in lacking if self._is_done or self._is_ours(each)]

    def _is_ours(self, each: Attachment) -> bool:
        made, managed = self._draft.made, self._draft.managed_privileges
        is_managed = each.kind == "grant" and each.name in managed and not each.subject
        return is_managed or (each.is_dbt_index if made is None else each.identity in made)

    def _attach(self, relation: Relation, attachments: Collection[Attachment]) -> None:
        kind = keyword_of(self._engine, relation) if attachments else ""
        fitting = [each for each in attachments if kind != "VIEW" or not each.has_index]
        self._run_if_columns_exist(each.create(self._engine, relation, kind) for each in fitting)

    def _run_if_columns_exist(self, statements: Iterable[str]) -> None:
        for statement in statements:
            try:
                with savepoint(self._engine):
                    self._engine.execute(statement)
            except ServerError as error:
                if error.code != errorcodes.UNDEFINED_COLUMN:
                    raise

    def _rename_index(self, name: str, new_name: str) -> None:
        index = self._engine.render(self._table._replace(name=name))
        self._engine.execute(f"ALTER INDEX IF EXISTS {index} RENAME TO {self._engine.quote(new_name)}")


def _spare_name(index: Attachment) -> str:
    return f"pipelines_index_{index.subject}"
