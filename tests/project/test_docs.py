"""Runs the python blocks of the README and docs/. The blocks of one page share their names."""

import re
import textwrap
from pathlib import Path

import pytest
from optional_parts import import_geometric

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def blocks_of(page):
    """Each is padded to its place on the page, so that a traceback shows the right line."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, found.start(2)) + textwrap.dedent(found[2])
        for found in BLOCK.finditer(text)
    ]


def run_page(page):
    names = {"__name__": "example"}
    for block in blocks_of(page):
        exec(compile(block, str(page), "exec"), names)


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    if any("torch_geometric" in block for block in blocks_of(page)):
        import_geometric("torch_geometric")
    monkeypatch.chdir(tmp_path)
    run_page(page)


def test_a_wrong_example_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n- item\n  ```python\n  assert x == 2\n  ```\n")
    with pytest.raises(AssertionError) as failure:
        run_page(page)
    assert failure.traceback[-1].lineno + 1 == 6


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
