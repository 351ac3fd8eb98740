"""The manual's links lead somewhere, and its commands and run files are ones that tunixctl takes."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from tunix_common.config import load_run_file
from tunix_console.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def links(page):
    return [link for link in re.findall(r"\]\((\S+?)\)", prose(page)) if "://" not in link]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_and_anchor_exists(page):
    def exists(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not exists(link)] == []


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert {f"docs/{page.name}" for page in others} - set(links(readme)) == set()


def test_the_pages_that_the_code_names_exist():
    folders = ("benchmarks", "docker", "examples", "k8s", "services", "tunix_common")
    named = {
        name
        for folder in folders
        for pattern in ("*.py", "*.yaml", "*.ipynb", "*Dockerfile")
        for path in (ROOT / folder).rglob(pattern)
        for name in re.findall(r"\bdocs/[\w-]+\.md", path.read_text(encoding="utf-8"))
    }
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_every_command_and_flag_exists():
    commands = typer.main.get_command(app).commands
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES).replace("\\\n", " ")
    typed = re.findall(r"tunixctl ([a-z-]*[a-z])\b([^`|#\n]*)", text.replace("tunixctl --", ""))
    assert typed
    for name, rest in typed:
        flags = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert {word for word in shlex.split(rest) if word.startswith("--")} <= flags, rest


@each_page
def test_whole_sections_of_run_files_are_valid(page, tmp_path):
    """Each is laid over a small run file. Pieces of an environment's entry are left out."""
    sections = "model|rollout|pipeline|train|eval|episodes|sampler"
    usual = {
        "model": "model: any/model",
        "run_dir": "run_dir: run",
        "environments": "environments: [{name: any, address: 'localhost:1', tasks: any.jsonl}]",
        "train": "train: {steps: 1}",
    }
    pattern = rf"```yaml\n((?:{sections}):.*?)```"
    for block in re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL):
        rest = [line for key, line in usual.items() if not re.search(f"^{key}:", block, re.M)]
        (tmp_path / "run.yaml").write_text(block + "\n".join(rest))
        assert load_run_file(tmp_path / "run.yaml", ["train.steps=1"])
