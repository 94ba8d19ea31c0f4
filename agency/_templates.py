"""Jinja templates, as prompts use them."""

from collections.abc import Mapping
from typing import Any


class Template:
    """A compiled template. A syntax error or a missing variable is a `ValueError` that names it."""

    def __init__(self, name: str, source: str) -> None:
        from jinja2 import StrictUndefined, TemplateSyntaxError
        from jinja2.sandbox import SandboxedEnvironment

        self._name = name
        environment = SandboxedEnvironment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise ValueError(f"Template {name!r}, line {error.lineno}: {error.message}") from None

    def render(self, data: Mapping[str, Any]) -> str:
        from jinja2 import TemplateError

        try:
            return self._template.render(data)
        except TemplateError as error:
            raise ValueError(f"Template {self._name!r}: {error.message}") from None
