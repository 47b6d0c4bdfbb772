"""Links between the manual's pages lead to files and headings that exist."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def list_anchors(page):
    """The anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iterate_links(page):
    """The file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\(([^:#)]*)(?:#([^)]*))?\)", read_prose(page)):
        yield (page.parent / path if path else page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    broken_links = [
        (target.name, anchor)
        for target, anchor in iterate_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert not broken_links


def test_readme_links_to_every_page():
    linked_pages = {target for target, _ in iterate_links(ROOT / "README.md")}
    assert not [page.name for page in ROOT.glob("docs/*.md") if page.resolve() not in linked_pages]
