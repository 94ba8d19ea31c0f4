import re

import pytest

from support.helpers import ROOT
from support.manual import PAGES, blocks, commands

NAMES = [page.relative_to(ROOT).as_posix() for page in PAGES]


@pytest.mark.parametrize("page", [name for name in NAMES if blocks(name, "python") or commands(name)])
def test_a_page_with_examples_has_a_test(page):
    tests = [*ROOT.glob("tests/manual/test_*.py"), ROOT / "tests/temporal/test_durable_manual.py"]
    assert any(f'"{page}"' in test.read_text(encoding="utf-8") for test in tests)


def test_the_links_of_the_readme_lead_somewhere():
    """The site's build checks those of the other pages."""
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[0].read_text(encoding="utf-8"))
    assert len(links) > 30
    for path, anchor in links:
        target = ROOT / (path or "README.md")
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"\W+", "-", heading.lower()) for heading in headings]
