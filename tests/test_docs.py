"""The manual's links lead somewhere, and its commands and flags are ones that the program takes."""

import re
import shlex
from pathlib import Path

import pytest

from aioinfer.cli import flags

ROOT = Path(__file__).resolve().parent.parent
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.M | re.S)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    links = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [link for link in links if "://" not in link]


def leads_somewhere(link, source):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_and_anchors_exist(page):
    assert [link for link in relative_links(page) if not leads_somewhere(link, page)] == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Rank 0's `-tp`\n```sh\n# comment\n```\n[a](#rank-0s--tp) [b](#comment) [c](c.md)"
    )
    assert [leads_somewhere(link, page) for link in relative_links(page)] == [True, False, False]


def test_pages_that_the_code_names_exist():
    sources = [*ROOT.glob("deploy/*")]
    for folder in ("aioinfer", "bench", "examples"):
        sources += (ROOT / folder).rglob("*.py")
    text = "\n".join(source.read_text() for source in sources)
    named = set(re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", text))
    assert named
    assert [link for link in named if not leads_somewhere(link, ROOT / "README.md")] == []


def test_the_readme_lists_every_page():
    listed = {link.partition("#")[0] for link in relative_links(ROOT / "README.md")}
    assert [page.name for page in MANUAL if f"docs/{page.name}" not in listed] == []


def documented_commands():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    return re.findall(r"^[\w=,./ ]*\baioinfer ((?:serve|doctor|batch|tune) .*)", text, re.M)


@pytest.mark.parametrize("command", documented_commands())
def test_a_documented_command_is_accepted(command):
    arguments = shlex.split(command, comments=True)
    invocation = flags.parse(arguments, {"AIOINFER_CLUSTER_SECRET": "s" * 64})
    assert (invocation.command, list(invocation.warnings)) == (arguments[0], [])
