"""dbt on an engine with transactions: a model, its checks and its record share one transaction of ours."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from pipelines.core.builder import Attempt, Built
from pipelines.core.errors import PipelinesError
from pipelines.core.graph import Node
from pipelines.sql.tokens import Token
from pipelines.state.window_inputs import time_column
from pipelines.tools.dbt.backend import DbtBackend
from pipelines.tools.dbt.lent_connection import LentConnection
from pipelines.tools.draft import Draft, new_draft


class TransactionalBackend(DbtBackend):
    """Lends dbt the engine's connection. Hooks with `transaction: false` run outside the transaction."""

    connection_type = LentConnection
    steps_aside = replaces_windows = True
    runs_hooks_outside = True  # if not, those with `transaction: false` never run

    @contextmanager
    def _lent(self, draft: Draft | None = None) -> Iterator[LentConnection]:
        with self.engine.session() as driver:
            connection = self.connection_type(self.engine, driver, draft)
            connection.guard = self.session.runner.guard
            with self.session.runner.using(connection):
                yield connection

    def checking(self) -> AbstractContextManager[object]:
        return self._lent()

    @contextmanager
    def after_commits(self, nodes: Sequence[Node]) -> Iterator[LentConnection]:
        with self._lent() as connection:
            connection.published = [self.run.names.relation(node.key) for node in nodes]
            yield connection

    def build(self, node: Node, attempt: Attempt) -> Built:
        config = self.session.config(node)
        if self.runs_hooks_outside and not all(hook.transaction for hook in config.pre_hook):
            with self._lent():
                self.session.runner.run_hooks(node.native_id, "pre_hooks", [False], attempt.full_refresh)
        inside = {
            name: [hook for hook in config[name] if hook.transaction] for name in ("pre_hook", "post_hook")
        }
        with self.engine.transaction():
            draft = new_draft(self.engine, self.run.names, node.key, attempt)
            if attempt.batch and attempt.batch.replaces and attempt.exists:
                draft.attempt = self._clearing_window(node, draft)
            draft.managed_privileges = [name.upper() for name in config.get("grants") or ()]
            draft.is_disposable = self.session.runner.holds_failures
            with self._lent(draft) as connection:
                built = self._run_model(node, attempt, inside)
            postponed = connection.postponed
            if attempt.batch and not attempt.batch.is_first:  # those of every window follow the last
                postponed = list(dict.fromkeys([*attempt.detail.get("postponed", ()), *postponed]))
            if postponed:
                built = replace(built, detail={**built.detail, "postponed": postponed})
            hooks_follow = bool(postponed) or (
                self.runs_hooks_outside and inside["post_hook"] != config.post_hook
            )
            return draft.publish(replace(built, hooks_follow=hooks_follow))

    def _clearing_window(self, node: Node, draft: Draft) -> Attempt:
        """Deletes the window's rows just before dbt writes the new ones, after any change of columns."""
        attempt, engine = draft.attempt, self.engine
        assert attempt.batch and node.windows
        pending, written = list(attempt.batch.windows), node.windows.column

        def before_statement(tokens: Sequence[Token]) -> None:
            attempt.before_statement(tokens)
            names = (token.parts[-1].lower() for token in tokens[:4] if token.is_name)
            if (
                pending
                and tokens[0].word in ("INSERT", "MERGE", "DELETE")
                and draft.table.name.lower() in names
            ):
                if not (time := time_column(engine, written, engine.columns(draft.location))):
                    raise PipelinesError(f"Its event_time is {written}, and its table has no such column.")
                engine.index(draft.location, [time[0].strip('"')])
                engine.execute(
                    f"DELETE FROM {engine.render(draft.location)} WHERE {pending.pop().condition(time[0])}"
                )

        return replace(attempt, before_statement=before_statement)

    def run_post_hooks(self, node: Node, detail: Mapping[str, Any]) -> None:
        """Only those that were not part of the build's transaction."""
        with self.after_commits([node]) as connection:
            for statement in detail.get("postponed", ()):
                connection.cursor().execute(statement)
            self.session.runner.run_hooks(node.native_id, "post_hooks", [False], self.run.full_refresh)
