"""The manual's examples run and print what it says, and its links lead somewhere.

A page's blocks run in order, in one namespace and one folder. A block's language says how:

python  it runs
py      a fragment. It runs if `support.manual` has stand-ins for that page, and is otherwise only compiled
sh      its `torchtailor` lines run
shell   too slow or not for this machine, as is a block with no language: only its flags are checked
text    lines that the command before it prints, where `...` stands for any others
"""

import importlib.util
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

import torchtailor as tt
from support.cli import run_cli
from support.manual import STAND_INS
from torchtailor.cli.app import _build_app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")
# What does not run without an optional package, or without the hub.
UNAVAILABLE = re.compile(r"needs (torchvision|timm), which is not installed|hub is out of reach")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def lines_of(block):
    lines = block.replace("\\\n", " ").replace(" && ", "\n").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def commands(block):
    return [words[1:] for words in lines_of(block) if words[:1] == ["torchtailor"]]


def is_same_line(shown, printed):
    """Figures may move by 2% with the releases of torch and transformers, whose code is what is traced."""
    words = [NUMBER.sub("#", line).split() for line in (shown, printed)]
    figures = [[float(n.replace(",", "")) for n in NUMBER.findall(line)] for line in (shown, printed)]
    return words[0] == words[1] and figures[0] == pytest.approx(figures[1], rel=0.02)


def is_excerpt(shown, printed):
    rest = printed.splitlines()
    for run in (part.splitlines() for part in shown.split("...\n")):
        windows = (rest[start : start + len(run)] for start in range(len(rest) - len(run) + 1))
        start = next((at for at, lines in enumerate(windows) if all(map(is_same_line, run, lines))), None)
        if start is None:
            return False
        rest = rest[start + len(run) :]
    return True


def test_an_excerpt_must_have_the_same_words_figures_and_order():
    printed = "Fits, with 8.55 GiB.\n\nPeak  12.6 GiB\n  inputs  1,024 B\n"
    assert is_excerpt("Fits, with 8.56 GiB.\n...\nPeak 12.6 GiB\ninputs 1,024 B\n", printed)
    wrong = "Fits, with 9.55 GiB.\n", "Peak 12.6 MiB\n", "Peak 12.6 GiB\n...\nFits, with 8.55 GiB.\n"
    assert not any(is_excerpt(shown, printed) for shown in wrong)


@each_page
def test_examples(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHTAILOR_CONFIG_DIR", str(tmp_path))
    namespace, printed, left_out = {"__name__": "example"}, None, []
    for language, block in BLOCK.findall(text_of(page)):
        code = compile(block, str(page), "exec") if language in ("python", "py") else None
        if code and re.search(r"\b(torchvision|timm)\b", block) and not has_vision():
            left_out.append(block)
        elif language == "python":
            exec(code, namespace)
        elif language == "py" and page.name in STAND_INS:
            exec(code, namespace | STAND_INS[page.name]())
        elif language == "text" and printed is not None:
            assert is_excerpt(block, printed), printed
        printed = None
        for command in commands(block) if language == "sh" else ():
            result = run_cli(*command)
            if UNAVAILABLE.search(result.err):
                left_out.append(shlex.join(command))
                break
            assert result.code == 0, (command, result.err)
            printed = result.out
    if left_out:
        pytest.skip(f"All ran but what needs the hub or the vision extra: {left_out}")


def has_vision():
    return all(map(importlib.util.find_spec, ("torchvision", "timm")))


@each_page
def test_commands_that_do_not_run_here_have_real_flags_and_scripts(page):
    verbs = typer.main.get_command(_build_app()).commands
    for language, block in BLOCK.findall(text_of(page)):
        is_command = language in ("sh", "shell") or block.startswith("torchtailor ")
        for verb, *arguments in commands(block) if is_command else ():
            if verb != "VERB":
                verbs[verb].make_context(verb, arguments)
    paths = re.findall(r"(?<![\w/])(?:benchmarks|examples|tests|src)/[\w/.-]*\w", text_of(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links(page):
    broken = []
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", text_of(page))):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        broken += [] if file.exists() and (not anchor or anchor in anchors(file)) else [target]
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in text_of(PAGES[0])] == []


@pytest.mark.parametrize("name", tt.__all__)
def test_every_public_name_exists_and_is_in_the_manual(name):
    assert getattr(tt, name).__doc__
    assert any(re.search(rf"\b{name}\b", text_of(page)) for page in PAGES)
