"""Drawing the parts of the page. All that a user or a model wrote is text, or Markdown with no HTML."""

import re
from functools import lru_cache
from importlib.resources import files
from typing import Any
from urllib.parse import quote

import jinja2
from markdown_it import MarkdownIt
from markupsafe import Markup

from agency._util.text import fix_surrogates


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(re.match(r"https?://|mailto:", url, re.IGNORECASE))


# An image would be fetched as soon as it is shown, and its URL could carry the conversation away.
_markdown = _Markdown("js-default", {"html": False, "breaks": True}).disable("image")


@lru_cache(maxsize=64)  # The Stored panel is drawn again each second.
def _as_html(text: str) -> Markup:
    html = _markdown.render(text).replace("<a href=", '<a target="_blank" rel="noreferrer" href=')
    return Markup(html)


_environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
_environment.filters |= {"markdown": _as_html, "quoted": lambda text: quote(text, errors="surrogateescape")}
_macros = _environment.from_string(
    files(__package__).joinpath("page.html").read_text(encoding="utf-8")
).module


def draw(macro: str, *data: Any) -> str:
    """Return one of the macros in page.html."""
    return fix_surrogates(str(getattr(_macros, macro)(*data)).strip())
