"""Run the product as a user does, and compare its answers with PyTorch's."""

import contextlib
import copy
import importlib.util
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch

import modelport
from modelport.runtime.core.nesting import flatten_outputs
from tests import warm

ROOT = Path(__file__).parents[1]
MODELPORT = [sys.executable, str(ROOT / "tests/warm.py")]


def command(*args, cwd=None, status=0):
    done = warm.run_command(list(map(str, args)), cwd)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


@contextlib.contextmanager
def serving(bundle, *flags, python=sys.executable, **settings):
    line = [python, "-m", "modelport", "serve", str(bundle), "--port", "0", *flags]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **settings) as server:
        try:
            found = re.search(r"http://(127\.0\.0\.1:\d+)$", server.stdout.readline())
            assert found, server.stderr.read()
            server.address = found[1]
            yield server
        finally:
            server.terminate()
        assert (server.wait(30), server.stderr.read()) == (0, "")


def fork_after_loading(bundle, inputs, formats, ways, folder):
    np.savez(folder / "inputs.npz", **inputs)
    arguments = [sys.executable, ROOT / "tests/forking.py", bundle, folder / "inputs.npz", formats, ways]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]


def seeded_weights(*args):
    subprocess.run([sys.executable, ROOT / "benchmarks/upstream_weights.py", *map(str, args)], check=True)


def benchmark(name):
    """Its folder is kept off the path, where some of its files would hide folders of the tests."""
    spec = importlib.util.spec_from_file_location(name, ROOT / f"benchmarks/{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def write_model(path, source):
    path.write_text("import torch\nfrom torch import nn\n" + textwrap.dedent(source))
    return path


def in_process(model):
    """A closure cannot be pickled, so the model is exported here, which saves a worker importing torch."""
    model.closure = lambda: None
    return model


def export(model, samples, output, **options):
    return modelport.export(in_process(model), samples, output, **{"budget": 1, **options})


def assert_same_answers(loaded, model, calls):
    for inputs in calls:
        with torch.no_grad():
            expected = flatten_outputs(copy.deepcopy(model)(**copy.deepcopy(inputs)))
        got = loaded(**inputs)
        assert list(got) == list(expected)
        for name, tensor in expected.items():
            wanted = np.asarray(tensor)
            assert (got[name].shape, got[name].dtype) == (wanted.shape, wanted.dtype)
            scale = np.abs(wanted[np.isfinite(wanted)].astype(np.float64)).max(initial=0)
            np.testing.assert_allclose(got[name], wanted, rtol=1e-3, atol=1e-4 * scale + 1e-7)


def randn(*shapes, name="x", scale=1.0):
    generator = torch.Generator().manual_seed(len(shapes))
    return [{name: scale * torch.randn(shape, generator=generator)} for shape in shapes]
