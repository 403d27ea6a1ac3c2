"""Whatever ends a run, its output is the old bundle or the new one, and no process outlives it."""

import contextlib
import os
import random
import resource
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil
import pytest

import modelport
from modelport.build.core import table
from modelport.build.core.budget import Budget
from modelport.runtime.bundle.manifest import check_files, read_manifest
from modelport.runtime.rpc import worker
from tests.tiny_onnx import linear, weight

pytestmark = [pytest.mark.cold, pytest.mark.slow]

WIDTH = 512
KILLS = int(os.environ.get("MODELPORT_KILLS", "15"))


@pytest.fixture
def folder(tmp_path):
    for seed in (0, 1):
        linear(tmp_path / f"{seed}.onnx", seed, WIDTH)
    assert start(tmp_path, 0).wait() == 0
    return tmp_path


def start(folder, seed, **settings):
    arguments = ["export", f"{seed}.onnx", "--to", "onnx", "-o", "bundles/out", "--force", "--budget", "1"]
    variables = os.environ | {"MODELPORT_CACHE_DIR": str(folder / "cache"), "SURVIVAL": str(folder)}
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-m", "modelport", *arguments], cwd=folder, env=variables, **pipes, **settings
    )


def seed_of_bundle(folder):
    """It raises unless every file is the manifest's, and the answers are those of the source that it names."""
    output = folder / "bundles/out"
    manifest = read_manifest(output)
    check_files(output, manifest)
    assert {str(path.relative_to(output)) for path in output.rglob("*") if path.is_file()} == {
        *manifest.files,
        "manifest.json",
    }
    seed = int(manifest.source[0])
    np.testing.assert_allclose(
        modelport.load(output)(np.eye(1, WIDTH, dtype="f"))["y"][0], weight(WIDTH, WIDTH, seed=seed)[0]
    )
    return seed


def strays(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.environ().get("SURVIVAL") == str(folder))
    return found


def assert_no_strays(folder):
    deadline = time.monotonic() + 2
    while strays(folder):
        assert time.monotonic() < deadline, [each.cmdline() for each in strays(folder)]
        time.sleep(0.05)


def assert_resumes(folder):
    seed = 1 - seed_of_bundle(folder)
    assert start(folder, seed).wait() == 0
    assert seed_of_bundle(folder) == seed
    assert [path.name for path in (folder / "bundles").iterdir()] == ["out"]
    assert not list((folder / "cache").rglob(".modelport-work-*"))


def test_killed_at_random_moments(folder):
    """Writing the bundle takes a hundredth of a run, so a third of the moments are aimed at it."""
    draw, began = random.Random(0), time.monotonic()
    assert start(folder, 0).wait() == 0
    seconds, kills = time.monotonic() - began, 0
    while kills < KILLS:
        with start(folder, 1 - seed_of_bundle(folder)) as run:
            if kills % 3 == 0:
                assert any("Writing the bundle" in line for line in run.stderr)
            time.sleep(draw.uniform(0, 0.06 if kills % 3 == 0 else seconds))
            run.kill()
        kills += run.returncode == -signal.SIGKILL
        assert_no_strays(folder)
    assert_resumes(folder)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_interrupted(sent, folder):
    with start(folder, 1, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as run:
        assert any("Building" in line for line in run.stderr)
        run.send_signal(sent)
        assert "Traceback" not in run.stderr.read()
    assert (run.returncode, seed_of_bundle(folder)) == (128 + sent, 0)
    assert not list(folder.rglob(".modelport-work-*"))
    assert_no_strays(folder)


@pytest.mark.parametrize(("room", "is_cached"), [(100, False), (500_000, False), (500_000, True)])
def test_out_of_disk(room, is_cached, folder):
    """With its steps cached, a run gets as far as the bundle."""
    with start(
        folder, 0 if is_cached else 1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room,) * 2)
    ) as run:
        errors = run.stderr.read()
    assert (run.returncode, seed_of_bundle(folder)) == (2, 0)
    assert "out of disk space" in errors
    assert "Traceback" not in errors
    assert_resumes(folder)


def test_two_runs_aimed_at_one_output_do_not_mix(folder):
    for _ in range(2):
        runs = [start(folder, seed) for seed in (0, 1)]
        assert [run.wait() for run in runs] == [0, 0]
        assert seed_of_bundle(folder) in (0, 1)
    assert [path.name for path in (folder / "bundles").iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("ctypes.string_at(0)", "SIGSEGV"),
        ("time.sleep(600)", "timed out"),
        ("held = b'x' * 10**9; time.sleep(600)", "out of memory"),
    ],
    ids=["segfault", "hang", "memory"],
)
def test_a_faulty_worker_costs_only_its_candidate(fault, words, tmp_path, monkeypatch):
    plugin = f"""
        import ctypes, time
        from modelport.build.core.table import Step
        def run(job):
            {fault}
        RECORDS = [Step("fuse", "faulty:run", (), "onnx", "onnx")]
    """
    (tmp_path / "faulty.py").write_text(textwrap.dedent(plugin))
    (installed := tmp_path / "faulty-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: faulty\nVersion: 1")
    (installed / "entry_points.txt").write_text("[modelport.plugins]\nfaulty = faulty:RECORDS")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(table, "_plugins", table._plugins.__wrapped__)
    monkeypatch.setattr(worker, "default_memory_limit", lambda: 7 * 10**8)
    monkeypatch.setattr(Budget, "step_limit", lambda self, **_: 3 if fault.startswith("time") and self.is_met else 600)
    report = modelport.optimize(
        linear(tmp_path / "model.onnx"), None, tmp_path / "out", to="onnx", exact=True, budget=30
    )
    fused = next(each for each in report.candidates if each.name == "onnx-fp32-fused")
    assert (fused.status, words in fused.reason) == ("failed", True)
    assert modelport.load(tmp_path / "out").artifact == report.chosen
