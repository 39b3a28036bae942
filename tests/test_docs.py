"""The manual's examples run, and its links lead somewhere.

A page's `python` blocks run in order in one namespace, and then the `torchtailor` lines of its `sh` blocks.
A fragment that cannot run by itself is marked `py`.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import torchtailor as tt
from support.cli import run_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = ("torchvision", "timm")


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("torchtailor ")]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") or commands(p)], ids=lambda p: p.name
)
def test_examples(page, tmp_path, monkeypatch):
    for package in OPTIONAL:
        if any(package in block for block in (*blocks(page, "python"), *blocks(page, "sh"))):
            pytest.importorskip(package)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHTAILOR_CONFIG_DIR", str(tmp_path))
    namespace = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)
    for command in commands(page):
        result = run_cli(*command)
        if "hub is out of reach" in result.err:
            pytest.skip("needs the Hugging Face hub")
        assert result.code == 0, (command, result.err)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("name", tt.__all__)
def test_every_public_name_exists_and_is_in_the_manual(name):
    assert getattr(tt, name).__doc__
    assert any(re.search(rf"\b{name}\b", page.read_text(encoding="utf-8")) for page in PAGES)
