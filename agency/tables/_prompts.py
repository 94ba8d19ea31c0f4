"""Writing a row's values into a prompt as the file has them, and not as Python would."""

import json
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from agency._util.templates import Template
from agency._util.text import fix_surrogates
from agency.tables._cells import Empty, TableRow, as_text
from agency.tables._headers import NeededColumns, find_column, folded

logger = logging.getLogger("agency.tables")

_ROW = "row"
# The filters that would turn their input into a text with Python's `str`.
_TEXT_FILTERS = """capitalize center e escape indent lower replace striptags title trim truncate upper
wordcount wordwrap""".split()  # noqa: SIM905
_JINJA_WORDS = ("true", "false", "none", "True", "False", "None", "self")
_NOT_FILLED_IN = re.compile(r"\{#.*?#\}|\{%-?\s*raw\s*-?%\}.*?endraw", re.DOTALL)
_IN_BRACES = re.compile(r"\{\{[-+]?\s*(.*?)\s*-?\}\}", re.DOTALL)


class RowTemplate(Template):
    """The template of a table's prompts. Wherever it makes a text of a value, it uses `as_text`."""

    def __init__(self, source: str) -> None:
        from jinja2 import nodes

        # The text of each {{ ... }}, with and without its filters. Either may be meant as a column's name.
        inside = _IN_BRACES.findall(_NOT_FILLED_IN.sub("", source))
        self._phrases = [phrase for text in inside for phrase in (text.partition("|")[0].strip(), text)]
        try:
            super().__init__("prompt", source)
        except ValueError as error:
            wrong = next((phrase for phrase in self._phrases if phrase and not _is_expression(phrase)), None)
            raise ValueError(f"{str(error).rstrip('.')}. {_how_to_write(wrong or 'First name')}") from None
        environment = self._template.environment.overlay(finalize=_as_text)
        environment.filters = environment.filters | {"string": _as_text}
        environment.tests = environment.tests | {"none": lambda cell: cell is None or isinstance(cell, Empty)}
        environment.policies = environment.policies | {
            "json.dumps_kwargs": {"sort_keys": True, "default": _as_text}
        }

        def filtered(value: nodes.Expr, name: str, *arguments: nodes.Expr) -> nodes.Filter:
            return nodes.Filter(value, name, list(arguments), [], None, None, lineno=value.lineno)

        # `finalize` converts only what a {{ ... }} gives in the end. `~`, `join` and the text filters call
        # `str` themselves, so our `string` filter is put in front of them.
        tree = environment.parse(source)
        self.needed = self._needed(tree)
        for joined in list(tree.find_all(nodes.Concat)):
            joined.nodes = [filtered(part, "string") for part in joined.nodes]
        for call in list(tree.find_all(nodes.Filter)):
            if call.node is not None and call.name in _TEXT_FILTERS:
                call.node = filtered(call.node, "string")
            elif call.node is not None and call.name == "join" and len(call.args) < 2 and not call.kwargs:
                call.node = filtered(call.node, "map", nodes.Const("string"))
        tree.set_environment(environment)
        self._template = environment.from_string(tree)
        self._columns: tuple[str, ...] | None = None
        self._other_case: dict[str, str] = {}
        self._warned: set[str] = set()

    def check_names_a_column(self) -> None:
        if not (self.needed.names or self.needed.is_whole_row):
            how = _how_to_write(self._phrases[0]) if self._phrases else "Write one as {{ name }}."
            raise ValueError(f"The prompt names no column, so every row would get the same. {how}")

    def fill(self, row: TableRow) -> str:
        if tuple(row.values) != self._columns:
            self._match(row.values)
            self._columns = tuple(row.values)
        other_case = {name: row.values[column] for name, column in self._other_case.items()}
        try:
            return render(self, {_ROW: _Row(row, self.needed.optional)} | other_case | row.values)
        except ValueError as error:
            hint = self._hint(row.values)
            raise ValueError(f"{row.place}: {error} {hint}{list_columns(row.values)}") from None

    def _needed(self, tree: Any) -> NeededColumns:
        from jinja2 import nodes

        def column(node: Any) -> str | None:
            """Return the name in `name`, `row["name"]` or `row.name`."""
            if isinstance(node, nodes.Getattr | nodes.Getitem) and getattr(node.node, "name", "") == _ROW:
                return node.attr if isinstance(node, nodes.Getattr) else str(getattr(node.arg, "value", ""))
            return node.name if isinstance(node, nodes.Name) else None

        # A column may have the name of one of Jinja's functions, such as `range`.
        variables = self.variables() | (set(self._phrases) & self._template.environment.globals.keys())
        fields = [item for item in tree.find_all(nodes.Getitem) if column(item)]
        uses_of_row = [name for name in tree.find_all(nodes.Name) if name.name == _ROW]
        guards = tree.find_all((nodes.Filter, nodes.Test))
        optional = (
            column(each.node) for each in guards if each.name in ("default", "d", "defined", "undefined")
        )
        return NeededColumns(
            frozenset((variables - {_ROW}) | self.fields_of(_ROW)),
            frozenset(filter(None, optional)),
            is_whole_row=_ROW in variables and (len(uses_of_row) > len(fields) or not self.fields_of(_ROW)),
        )

    def _match(self, columns: Collection[str]) -> None:
        """Find the columns that the prompt names in another case, and refuse a name that Jinja misreads."""
        for phrase in self._phrases:
            if not phrase.isidentifier() or phrase in _JINJA_WORDS:
                for column in (each for each in columns if phrase and folded(each) == folded(phrase)):
                    raise ValueError(f"{{{{ {phrase} }}}} is read as an expression. {_how_to_write(column)}")
        self._other_case = {}
        for name in self.needed.names.difference(columns):
            if (found := find_column(name, columns)) is None:
                continue
            if name not in self.needed.optional:
                self._other_case[name] = found
            elif name not in self._warned:  # Using the column would change prompts whose answers are stored.
                self._warned.add(name)
                logger.warning("The prompt's %r has a default, so it does not stand for %r.", name, found)

    def _hint(self, columns: Collection[str]) -> str:
        """Show how to write a column that the prompt seems to mean, as `ticket_id` may mean "Ticket ID"."""
        letters = re.sub(r"[\W_]", "", folded(self._source))
        for column in columns:
            own = re.sub(r"[\W_]", "", folded(column))
            if (
                own
                and own in letters
                and not column.isidentifier()
                and column not in self.needed.among(columns)
            ):
                return f"{_how_to_write(column)} "
        return ""


class _Row(dict[str, Any]):
    """A template's `row`. It finds a column in another letter case, and the column "2024" as `row[2024]`."""

    def __init__(self, row: TableRow, optional: Collection[str]) -> None:
        super().__init__(row.values)
        self._optional = optional
        self._is_shown_as_text = row.is_shown_as_text

    def __missing__(self, name: object) -> Any:
        if str(name) in self._optional or (column := find_column(str(name), self)) is None:
            raise KeyError(name)
        return self[column]

    def to_json(self) -> str:
        return as_text({name: as_text(self[name]) for name in self} if self._is_shown_as_text else self)


def render(template: Template, data: Mapping[str, Any]) -> str:
    try:
        return fix_surrogates(template.render(data))
    except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
        problem = re.sub(r"'\S+\._Row object' has no attribute", "The row has no column", str(error))
        raise ValueError(f"{problem.rstrip('.')}.") from None


def list_columns(columns: Collection[str]) -> str:
    return f"The columns are: {', '.join(map(repr, columns))}."


def _how_to_write(column: str) -> str:
    return f"Write a column named {column!r} as {{{{ row[{json.dumps(column, ensure_ascii=False)}] }}}}."


def _is_expression(text: str) -> bool:
    try:
        Template("prompt", f"{{{{ {text} }}}}")
    except ValueError:
        return False
    return True


def _as_text(value: object) -> str:
    from jinja2 import Undefined

    if isinstance(value, _Row):
        return value.to_json()
    return str(value) if isinstance(value, Undefined) else as_text(value)  # `Undefined` raises here.
