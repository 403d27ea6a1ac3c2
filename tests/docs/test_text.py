"""What can be checked without running a page: its links, and the names that it uses."""

import re
import tomllib

import pytest
import typer

from modelport.cli import app
from tests.docs.pages import PAGES, commands
from tests.driving import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
        text = re.sub(r"(?ms)^```.*?^```", "", (page.parent / target if target else page).read_text())
        headings = re.findall(r"(?m)^#+ (.*)", text)
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, f"{target}#{anchor}"


@each_page
def test_commands_name_extras_make_targets_and_paths_that_exist(page):
    """Most commands that name these are never run."""
    script = "\n".join(commands(page))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name for listed in re.findall(r"\.\[(.*?)\]", script) for name in listed.split(",")} <= set(extras)
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    assert set(re.findall(r"(?m)^make ([\w-]+)", script)) <= set(targets)
    paths = re.findall(r"(?<!\S)(?:tests|benchmarks|examples|native)/[\w/.]*", script)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_manual_names_every_command_and_flag():
    words = set(re.findall(r"[\w-]+", " ".join(page.read_text() for page in PAGES)))
    pending = [typer.main.get_command(app)]
    for command in pending:
        subcommands = getattr(command, "commands", {})
        pending += subcommands.values()
        flags = [flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")]
        assert {*subcommands, *flags} - words == set()
