"""Traces the columns of one query. sqlglot parses it and resolves its names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from sqlglot import Dialect, MappingSchema, exp, parse
from sqlglot.dialects.dialect import NormalizationStrategy
from sqlglot.errors import ParseError
from sqlglot.lineage import to_node
from sqlglot.optimizer import Scope, traverse_scope
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers
from sqlglot.optimizer.qualify import qualify
from sqlglot.optimizer.scope import walk_in_scope

from pipelines.core.graph import Relation, reachable
from pipelines.core.lineage import OTHERS, ColumnId, TableLineage, Untraceable

# Given a table's name in the query: its key, and its columns if they are known.
Catalog = Callable[[Relation], tuple[str, Sequence[str] | None]]
_ADD_TIME_WINDOWS = ("tumble", "hop")
_MAKE_NUMBERS = ("range", "generate_series")
_MAY_BE_FIELD, _MAY_BE_SCHEMA = "may_be_field", "may_be_schema"  # notes on what sqlglot takes for a column


class _Output(NamedTuple):
    """A column of a subquery, a CTE or the whole query."""

    scope: Scope
    position: int


_Item = _Output | ColumnId


def trace_query(sql: str, dialect: str, catalog: Catalog) -> TableLineage:
    """Raises Untraceable if not even the names of its columns can be told."""
    try:
        return _Query(*_as_shown(_parse(sql, dialect), Dialect.get_or_raise(dialect)), catalog).trace()
    except ParseError as error:  # its message would quote the SQL, which may hold a secret
        line = f", at line {error.errors[0]['line']} once compiled" if error.errors else ""
        raise Untraceable(f"sqlglot cannot parse its SQL{line}") from None
    except Untraceable:
        raise
    except Exception:  # sqlglot raises errors of many types for SQL that it half understands
        raise Untraceable("sqlglot cannot resolve the names in its SQL") from None


def _parse(sql: str, dialect: str) -> exp.Expr:
    statements = [each for each in parse(sql, dialect) if each and not isinstance(each, exp.Semicolon)]
    query = statements[0] if len(statements) == 1 else None
    if isinstance(query, exp.Create) and not isinstance(query.this, exp.Schema):
        query = query.expression
    if not isinstance(query, exp.Query):
        raise Untraceable("its SQL is not a single query")
    if query.find(exp.Columns, exp.PositionalColumn):
        raise Untraceable("its SQL picks columns by pattern or position")
    query = query.unnest().copy()
    for table in list(query.find_all(exp.Table)):
        if isinstance(table.this, exp.Anonymous) and table.this.name.lower() in _ADD_TIME_WINDOWS:
            _spell_out_windows(table)
        elif dialect == "bigquery" and _is_array_of_outer_row(table):
            array = exp.column(table.this, table.args["db"])
            alias = exp.TableAlias(columns=[exp.to_identifier(table.alias_or_name)])
            table.replace(exp.Unnest(expressions=[array], alias=alias))
    if dialect == "bigquery":
        _name_arrays(query)
    if dialect == "duckdb":
        for call in list(query.find_all(exp.Dot)):
            if isinstance(call.expression, exp.Func):
                _restore_columns(call)
    return query


def _as_shown(query: exp.Expr, dialect: Dialect) -> tuple[exp.Expr, Dialect]:
    """An engine that stores plain names in upper case shows them in lower case, in keys and in columns."""
    if dialect.normalization_strategy is not NormalizationStrategy.UPPERCASE:
        return query, dialect
    for name in query.find_all(exp.Identifier):
        if name.name.isupper() and name.name.replace("$", "_").isidentifier():
            name.set("this", name.name.lower())
    return query, type(dialect)(normalization_strategy="lowercase")


def _name_arrays(query: exp.Expr) -> None:
    """sqlglot cannot resolve a subquery over an UNNEST that has no alias."""
    for number, unnest in enumerate(list(query.find_all(exp.Unnest))):
        select = unnest.parent_select
        if (
            isinstance(unnest.parent, exp.From)
            and not unnest.args.get("alias")
            and select
            and not select.is_star
        ):
            unnest.set("alias", exp.TableAlias(columns=[exp.to_identifier(f"__element_{number}")]))
            for column in select.find_all(exp.Column):
                column.meta[_MAY_BE_FIELD] = (
                    not column.table and column.find_ancestor(exp.From) is not unnest.parent
                )


def _restore_columns(call: exp.Dot) -> None:
    """In DuckDB, `name.lower()` means `lower(name)`. sqlglot takes all before the dot for a schema's name."""
    parameters = {each.name for function in call.find_all(exp.Lambda) for each in function.expressions}
    for name in list(call.this.find_all(exp.Identifier)):
        parent = name.parent
        is_label = name.arg_key == "this" and isinstance(parent, exp.PropertyEQ | exp.Anonymous)
        is_field = name.arg_key == "expression" and isinstance(parent, exp.Dot)
        if is_label or is_field or isinstance(parent, exp.Column) or name.name in parameters:
            continue
        if isinstance(parent, exp.Dot) and isinstance(parent.expression, exp.Identifier):
            parent.replace(exp.column(parent.expression, name))
        else:
            name.replace(exp.column(name)).meta[_MAY_BE_SCHEMA] = isinstance(parent, exp.Dot)


def _is_array_of_outer_row(table: exp.Table) -> bool:
    """In a subquery, `FROM orders.items` may mean UNNEST(orders.items)."""
    outer = table.parent_select and table.parent_select.parent_select
    if not (outer and table.db) or table.catalog or table.meta.get("quoted_table"):
        return False
    tables = (each for each in walk_in_scope(outer) if isinstance(each, exp.Table | exp.Subquery))
    return any(each.alias_or_name.lower() == table.db.lower() for each in tables)


def _spell_out_windows(table: exp.Table) -> None:
    """TUMBLE(table, time, ...) and HOP give the table's columns, and two more that are made from the time."""
    source, time = [*table.this.expressions, None, None][:2]
    if isinstance(source, exp.Column) and isinstance(time, exp.Column):
        inner = exp.Table(this=source.this, db=source.args.get("table"), catalog=source.args.get("db"))
        bounds = (exp.alias_(time, name) for name in ("window_start", "window_end"))
        table.replace(exp.select("*", *bounds).from_(inner).subquery(table.alias or source.name))


def _names(scope: Scope) -> list[str]:
    if isinstance(scope.expression, exp.SetOperation):
        left, right = map(_names, scope.set_operation_scopes)
        union = scope.expression
        if not union.args.get("by_name") or (union.side == "LEFT" and not union.args.get("on")):
            return left
        if listed := union.args.get("on"):
            return [each.name for each in listed]
        is_inner = union.kind == "INNER" and OTHERS not in left + right
        return [name for name in left if name in right] if is_inner else list(dict.fromkeys(left + right))
    if inner := _wrapped(scope):
        return _names(inner)
    selects = scope.expression.selects if isinstance(scope.expression, exp.Select) else []
    return [OTHERS if each.is_star and not each.alias else each.alias_or_name for each in selects]


def _wrapped(scope: Scope) -> Scope | None:
    """The query within parentheses or a LATERAL."""
    outer = scope.expression
    if isinstance(outer, exp.Subquery | exp.Lateral) and isinstance(outer.this, exp.Query):
        return next(iter(scope.subquery_scopes + scope.derived_table_scopes), None)
    return None


def _implied_conditions(query: exp.Expr) -> Iterator[exp.Expr]:
    """The selected expressions that DISTINCT, GROUP BY ALL or ORDER BY use without spelling them out."""
    if not isinstance(query, exp.Select):
        return
    distinct, group, order = (query.args.get(clause) for clause in ("distinct", "group", "order"))
    sorted_by = {column.name for column in order.find_all(exp.Column) if not column.table} if order else ()
    for each in query.selects:
        is_grouped = group and group.args.get("all") and not each.find(exp.AggFunc)
        if is_grouped or (distinct and not distinct.args.get("on")) or each.alias in sorted_by:
            yield each


class _Query:
    def __init__(self, query: exp.Expr, dialect: Dialect, catalog: Catalog) -> None:
        self._dialect = dialect
        # sqlglot folds the case of names where the engine ignores it. These undo that.
        self._spelling: dict[str, str] = {}
        self._tables: dict[str, tuple[str, dict[str, str] | None]] = {}
        for alias in query.find_all(exp.Alias):
            self._spelling.setdefault(self._folded(alias.alias), alias.alias)
        self._schema = MappingSchema(dialect=dialect, normalize=False)
        self._name_tables(normalize_identifiers(query, dialect=dialect), catalog)
        query = qualify(
            query,
            dialect=dialect,
            schema=self._schema,
            allow_partial_qualification=True,
            validate_qualify_columns=False,
            quote_identifiers=False,
        )
        self._scopes = {id(scope.expression): scope for scope in traverse_scope(query)}
        self._root = self._scopes[id(query)]

    def _folded(self, name: str) -> str:
        return self._dialect.normalize_identifier(exp.to_identifier(name, quoted=True)).name

    def _name_tables(self, query: exp.Expr, catalog: Catalog) -> None:
        """Gives each table a name of one part, as sqlglot needs all names to have equally many."""
        for table in list(query.find_all(exp.Table)):
            if table.db and isinstance(table.this, exp.Identifier):
                key, columns = catalog(Relation(table.db, table.name, table.catalog or None))
                name = f"__table_{len(self._tables)}"
                folded = {self._folded(column): column for column in columns} if columns else None
                self._tables[name] = key, folded
                if folded:
                    self._schema.add_table(name, dict.fromkeys(folded, "unknown"))
                    self._spelling = folded | self._spelling
                if not table.alias:
                    alias = self._dialect.normalize_identifier(table.this.copy())
                    table.set("alias", exp.TableAlias(this=alias))
                for part, value in (("this", exp.to_identifier(name)), ("db", None), ("catalog", None)):
                    table.set(part, value)
        for column in query.find_all(exp.Column):
            if column.db and any(
                key.lower().endswith(self._suffix(column)) for key, _ in self._tables.values()
            ):
                column.set("db", None)
                column.set("catalog", None)

    @staticmethod
    def _suffix(column: exp.Column) -> str:
        return f"/{column.db}/{column.table}".lower()

    def trace(self) -> TableLineage:
        lineage, names = TableLineage(), _names(self._root)
        for position, name in enumerate(names):
            shown = self._spelling.get(name, name)
            if name != OTHERS and name == f"_col_{position}":
                lineage.untraced[OTHERS] = "it has a column without a name"
                continue
            try:
                if names.count(name) > 1:
                    raise Untraceable(f"it has several columns named {shown}")
                first = self._read(self._root, name) if name == OTHERS else [_Output(self._root, position)]
                lineage.origins[shown] = self._origins(list(first))
            except Untraceable as error:
                lineage.untraced[shown] = str(error)
        for scope in self._scopes.values():
            for clause in ("where", "joins", "group", "having", "qualify", "order", "distinct"):
                parts = scope.expression.args.get(clause) or []
                for part in parts if isinstance(parts, list) else [parts]:
                    lineage.conditions |= self._conditions(scope, part)
            for part in _implied_conditions(scope.expression):
                lineage.conditions |= self._conditions(scope, part)
        return lineage

    def _conditions(self, scope: Scope, clause: object) -> set[ColumnId]:
        clause = clause.args.get("on") if isinstance(clause, exp.Join) else clause
        found: set[ColumnId] = set()
        for part in self._parts(clause) if isinstance(clause, exp.Expr) else ():
            with suppress(Untraceable):
                found |= self._origins(list(self._part_inputs(scope, part)))
        return found

    def _origins(self, items: list[_Item]) -> set[ColumnId]:
        return {item for item in reachable(items, self._inputs) if isinstance(item, ColumnId)}

    def _inputs(self, item: _Item) -> Iterator[_Item]:
        """What a column is made from directly."""
        if isinstance(item, ColumnId):
            return
        scope, position = item
        query = scope.expression
        if isinstance(query, exp.SetOperation):
            # The right side of EXCEPT only removes rows.
            for side in scope.set_operation_scopes[: 1 if isinstance(query, exp.Except) else 2]:
                names, name = _names(side), _names(scope)[position]
                if OTHERS in names or not (query.args.get("by_name") or position < len(names)):
                    raise Untraceable("the columns on one side of a UNION are not known")
                if not query.args.get("by_name"):
                    yield _Output(side, position)
                elif name in names:
                    yield _Output(side, names.index(name))
        elif inner := _wrapped(scope):
            yield _Output(inner, position)
        elif scope.pivots:
            yield from self._through_pivot(scope, position)
        else:
            assert isinstance(query, exp.Select)
            yield from self._expression_inputs(scope, query.selects[position])

    def _through_pivot(self, scope: Scope, position: int) -> Iterator[_Item]:
        if any(union.args.get("by_name") for union in self._root.expression.find_all(exp.SetOperation)):
            raise Untraceable("its SQL has both a PIVOT and a UNION BY NAME")
        for node in to_node(position, scope, self._dialect, self._schema, trim_selects=False).walk():
            if isinstance(node.expression, exp.Placeholder | exp.Star):
                raise Untraceable("the columns of its PIVOT are not known")
            if isinstance(node.expression, exp.Table):
                yield from self._read(node.expression, exp.to_column(node.name).name)

    @staticmethod
    def _parts(expression: exp.Expr) -> list[exp.Expr]:
        kinds = (exp.Column, exp.TableColumn, exp.Star, exp.Window, exp.Select, exp.SetOperation)
        return [part for part in walk_in_scope(expression) if isinstance(part, kinds)]

    def _expression_inputs(self, scope: Scope, expression: exp.Expr) -> Iterator[_Item]:
        for part in self._parts(expression):
            yield from self._part_inputs(scope, part)

    def _part_inputs(self, scope: Scope, part: exp.Expr) -> Iterator[_Item]:
        if isinstance(part, exp.Column) and part.table and not part.is_star:
            if part.meta.get(_MAY_BE_FIELD) and part.table not in scope.sources:
                raise Untraceable(f"{part.name} may be a column, or a field of an array's elements")
            if self._is_source(scope, part.table):
                yield from self._read(self._source(scope, part.table), part.name)
            else:  # a field of a struct
                yield from self._read_unqualified(scope, part.table)
        elif isinstance(part, exp.Column) and not part.table and part.name not in scope.selected_sources:
            if not part.meta.get(_MAY_BE_SCHEMA) or self._open_sources(scope):
                yield from self._read_unqualified(scope, part.name)
        elif isinstance(part, exp.Column | exp.TableColumn):  # a whole row, as in to_json(t)
            yield from self._whole_row(self._source(scope, part.text("table") or part.name))
        elif isinstance(part, exp.Window):
            for named in scope.expression.args.get("windows") or ():
                if named is not part and named.name == part.alias:
                    yield from self._expression_inputs(scope, named)
        elif isinstance(part, exp.Star):
            if not isinstance(part.parent, exp.Count | exp.Column):
                raise Untraceable("its SQL passes * to a function")
        elif not (inner := self._scopes.get(id(part))):
            raise Untraceable("sqlglot cannot resolve one of its subqueries")
        elif isinstance(part.parent, exp.Exists):
            if where := part.args.get("where"):
                yield from self._expression_inputs(inner, where)
        else:
            yield from self._whole_row(inner)

    def _open_sources(self, scope: Scope) -> list[Scope | exp.Table]:
        """Those of a query's sources whose columns are not all known."""
        sources = (self._source(scope, name) for name in scope.selected_sources)
        return [each for each in sources if OTHERS in (self._column_names(each) or [OTHERS])]

    def _column_names(self, source: Scope | exp.Table) -> list[str]:
        return (
            _names(source)
            if isinstance(source, Scope)
            else list(self._tables.get(source.name, ("", None))[1] or [])
        )

    def _read_unqualified(self, scope: Scope, name: str) -> Iterator[_Item]:
        """A name that sqlglot could give no table."""
        sources = [self._source(scope, each) for each in scope.selected_sources]
        possible = [each for each in sources if name in self._column_names(each)] + self._open_sources(scope)
        if len(sources) != 1 and len(possible) != 1:
            raise Untraceable(f"it is not known which table has {name}")
        return self._read((possible or sources)[0], name)

    def _is_source(self, scope: Scope | None, name: str) -> bool:
        return scope is not None and (name in scope.sources or self._is_source(scope.parent, name))

    def _source(self, scope: Scope, name: str) -> Scope | exp.Table:
        around: Scope | None = scope
        while around and name not in around.sources:
            around = around.parent
        if not around:
            raise Untraceable(f"it is not known which table has {name}")
        source = around.sources[name]
        if isinstance(source, Scope) and source is not self._scopes.get(id(source.expression)):
            # Within a recursive CTE, sqlglot takes the CTE's name to mean only its first query.
            cte = source.expression.find_ancestor(exp.CTE)
            return self._scopes[id(cte.this)] if cte else source
        assert isinstance(source, Scope | exp.Table)
        return source

    def _whole_row(self, source: Scope | exp.Table) -> Iterator[_Item]:
        if isinstance(source, Scope):
            names = _names(source) or [""]
        else:
            names = list(self._tables.get(source.name, ("", None))[1] or [OTHERS])
        if OTHERS in names:
            raise Untraceable("it reads whole rows of a table whose columns are not known")
        for position, name in enumerate(names):
            yield from (
                [_Output(source, position)]
                if name and isinstance(source, Scope)
                else self._read(source, name)
            )

    def _read(self, source: Scope | exp.Table, name: str) -> Iterator[_Item]:
        """The column of this name in a table, a subquery or a table function."""
        if isinstance(source, exp.Table):
            yield from self._read_table(source, name)
        elif name != OTHERS and name in (names := _names(source)):
            yield _Output(source, names.index(name))
        elif isinstance(call := source.expression, exp.UDTF) and not _wrapped(source):
            arrays, named = call.expressions, call.alias_column_names
            is_paired = isinstance(call, exp.Unnest) and name in named and len(arrays) == len(named)
            for argument in [arrays[named.index(name)]] if is_paired else call.iter_expressions():
                yield from self._expression_inputs(source, argument)
        else:
            yield from self._read(self._under_star(source, name), name)

    def _under_star(self, scope: Scope, name: str) -> Scope | exp.Table:
        """The one table of a `select *` whose columns are not known."""
        selects = scope.expression.selects if isinstance(scope.expression, exp.Select) else []
        stars = [each.find(exp.Star) for each in selects if each.is_star]
        is_plain = len(stars) == 1 and stars[0] and not any(stars[0].args.values())
        if is_plain and len(scope.selected_sources) == 1 and not scope.pivots:
            return self._source(scope, *scope.selected_sources)
        raise Untraceable(
            "it is not known which columns its * stands for"
            if name == OTHERS
            else f"it is not known which table has {name}"
        )

    def _read_table(self, table: exp.Table, name: str) -> Iterator[ColumnId]:
        if table.name in self._tables and isinstance(table.this, exp.Identifier):
            key, columns = self._tables[table.name]
            if renamed := table.alias_column_names:
                if not columns:
                    raise Untraceable(f"it renames the columns of {key}, which are not known")
                name = dict(zip(renamed, columns, strict=False)).get(name, name)
            if columns and name not in columns:
                raise Untraceable(f"{key} has no column {name}")
            yield ColumnId(key, columns[name] if columns else name)
            return
        call = table.this
        makes_numbers = isinstance(call, exp.GenerateSeries) or (
            isinstance(call, exp.Anonymous) and call.name.lower() in _MAKE_NUMBERS
        )
        if not makes_numbers or name == OTHERS or call.find(exp.Column):
            raise Untraceable("it reads a table function, a file, or a table without a schema")
