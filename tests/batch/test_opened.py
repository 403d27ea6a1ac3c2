"""The record of what a worker really read. A script that only reads files stands in for the model."""

import contextlib
import dataclasses
import json
import pkgutil
import shutil

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from modelport.batch import seccomp
from modelport.batch.file_log import logging_files, report_to
from modelport.batch.opened import record_opened
from modelport.runtime.rpc.worker import Worker

SCRIPT = """
import glob, os, pathlib, subprocess, tempfile
import h5py, numpy as np, safetensors.numpy
import helper
np.load("confidential.npy")
h5py.File("weights.h5").close()
safetensors.numpy.load_file({outside!r})
subprocess.run(["cat", "piped.txt"])
pathlib.Path("latest").resolve().read_text()
glob.glob("runs/*.pt")
os.path.exists("resume.pt")
pathlib.Path("log.txt").write_text("started")
with tempfile.TemporaryDirectory() as folder:
    os.listdir(folder)
"""


def follow(project, script, meanwhile=lambda: None):
    (project / "model.py").write_text(script)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(project)
        with contextlib.chdir(project), logging_files("source") as log, Worker("source") as worker:
            worker.call(pkgutil.resolve_name, "model:__name__")
    meanwhile()
    return record_opened(log, project, on_node=False)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    top = tmp_path_factory.mktemp("opened")
    (project := top / "project/runs").mkdir(parents=True)
    project = project.parent
    for name in ("helper.py", "piped.txt", "first", "second", "unread.txt", "log.txt"):
        (project / name).write_text("# nothing")
    (project / "latest").symlink_to("first")
    np.save(project / "confidential.npy", np.ones(2))
    h5py.File(project / "weights.h5", "w").close()
    save_file({"w": np.ones(2)}, top / "outside.safetensors")
    return project, follow(project, SCRIPT.format(outside=str(top / "outside.safetensors")))


@contextlib.contextmanager
def changed(path):
    before = path.read_bytes() if path.exists() else None
    path.write_bytes(bytes(len(before or b"?")))
    yield
    path.unlink() if before is None else path.write_bytes(before)


@pytest.mark.parametrize(
    "name",
    ["confidential.npy", "weights.h5", "../outside.safetensors", "helper.py", "piped.txt", "runs/9.pt", "resume.pt"],
)
def test_a_change_in_what_was_read_or_looked_for_is_noticed(recorded, name):
    project, record = recorded
    assert record.current_state(project) == record.state
    with changed(project / name):
        assert record.current_state(project) != record.state


@pytest.mark.parametrize("name", ["unread.txt", "log.txt", "new.py", "../beside.txt"])
def test_a_change_in_anything_else_is_not(recorded, name):
    project, record = recorded
    with changed(project / name):
        assert record.current_state(project) == record.state


def test_a_link_that_is_pointed_elsewhere_is_noticed(recorded):
    project, record = recorded
    for target, is_same in (("second", False), ("first", True)):
        (project / "latest").unlink()
        (project / "latest").symlink_to(target)
        assert (record.current_state(project) == record.state) == is_same


def test_the_record_names_no_file(recorded):
    text = json.dumps(dataclasses.asdict(recorded[1]))
    assert not [word for word in ("confidential", "helper", "outside", "runs") if word in text]


def test_a_project_that_reads_only_its_own_files_can_be_checked_out_afresh(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "weights").write_text("1")
    record = follow(project, "open('weights').close()")
    copy = shutil.copytree(project, tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(project)
    assert record.current_state(copy) == record.state


def test_nothing_is_known_of_a_file_that_was_saved_again_during_the_build(tmp_path):
    (tmp_path / "weights").write_text("1")
    assert follow(tmp_path, "open('weights').close()", lambda: (tmp_path / "weights").write_text("22")) is None


def test_nothing_is_known_where_the_system_cannot_report(tmp_path, monkeypatch):
    monkeypatch.setattr(seccomp, "start_reporting", lambda: None)
    with logging_files("source") as log:
        assert record_opened(log, tmp_path, on_node=False) is None
        report_to(log.follow().detach())
    assert record_opened(log, tmp_path, on_node=False) is None
