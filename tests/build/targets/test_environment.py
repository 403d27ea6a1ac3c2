"""`modelport env`, on an environment that needs no package index."""

import dataclasses
import subprocess
import sys

import pytest

from modelport.build.core.environments import Environment
from modelport.build.targets.environment import create, make_folder
from modelport.runtime.core.errors import InputError, StepError
from tests.driving import command

BARE = Environment("nothing", "{}.{}".format(*sys.version_info), (), ("json",))


def test_an_environment_works_where_it_lands_is_kept_and_survives_a_failed_update(tmp_path):
    steps, folder = [], tmp_path / "envs" / "bare"
    python = create(BARE, folder, None, steps.append)
    pip = subprocess.run([python.with_name("pip"), "--version"], capture_output=True, text=True, check=True)
    assert str(folder / "lib") in pip.stdout
    steps.clear()
    assert create(BARE, folder, None, steps.append) == python and not steps
    with pytest.raises(StepError, match="No module named 'absent'"):
        create(dataclasses.replace(BARE, imports=("absent",)), folder, None, steps.append)
    assert list(folder.parent.iterdir()) == [folder] and python.exists()


def test_another_folder_and_a_missing_python_are_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="not an environment that modelport made"):
        create(BARE, tmp_path, None, print)
    with pytest.raises(InputError, match=r"needs Python 2\.1"):
        create(dataclasses.replace(BARE, python="2.1"), tmp_path / "new", None, print)


def test_the_names_are_listed():
    assert "estimator" in command("env").stdout
    assert "Choose from estimator, tf-trt" in command("env", "other", status=2).stderr


def test_links_in_its_packages_survive_the_move(tmp_path):
    python = create(dataclasses.replace(BARE, links=(("new/name.py", "pip/__init__.py"),)), tmp_path / "e", None, print)
    (link,) = python.parents[1].glob("lib/*/site-packages/new/name.py")
    assert link.resolve() == link.parents[1] / "pip/__init__.py"


def test_a_file_that_was_put_into_its_folder_outlasts_an_update(tmp_path):
    for version in (1, 2):
        make_folder(
            tmp_path / "e", {"version": version}, "tool", lambda staged, _: (staged / "tool").mkdir(parents=True)
        )
        (tmp_path / f"e/notes-{version}.txt").touch()
    assert (tmp_path / "e/notes-1.txt").exists()
