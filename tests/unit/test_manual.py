"""The manual's links, source paths and config keys all exist."""

import re
from pathlib import Path

import pytest

from orchestrator.config.values import KEYS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


@each_page
def test_source_paths_exist(page):
    paths = re.findall(r"`((?:orchestrator|strategies|tests)/[a-z_/.]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


@each_page
def test_keys_exist(page):
    sections = "|".join({key.split(".")[0] for key in KEYS})
    named = re.findall(rf"[`' ]((?:{sections})\.[a-z_]+)[`=]", page.read_text())
    files = (".json", ".py", ".txt", ".safetensors")
    assert [key for key in named if key not in KEYS and not key.endswith(files)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []
