"""modelport as it is installed outside the checkout."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.build.targets.served_elsewhere import two_layers
from tests.driving import ROOT

pytestmark = pytest.mark.cold

JOB = """
import json, numpy, modelport
from modelport.runtime.engines.onnx import kernels as library

report = modelport.optimize("m.onnx", None, "out", to="onnx", exact=True, thorough=True, budget=60, threads=1)
shape = modelport.load("out")(numpy.ones((3, 128), "f"))["y"].shape
statuses = {each.name: each.status for each in report.candidates}
print(json.dumps([statuses["onnx-fp32-kernels"], shape, str(library.LIBRARY), str(library.sources())]))
"""


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_wheel_that_a_git_url_gives_runs_a_search_with_the_kernels(tmp_path):
    pip, alone = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index", "--no-cache-dir"]
    build = [*pip, "wheel", *alone, "--no-build-isolation", f"git+{ROOT.as_uri()}"]
    subprocess.run(build, cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("modelport-*-manylinux_2_28_*.whl")
    verdict = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", wheel], text=True)
    assert int(re.search(r'platform tag: "manylinux_2_(\d+)_', " ".join(verdict.split()))[1]) <= 28, verdict
    subprocess.run([*pip, "install", *alone, "--target", site := tmp_path / "site", wheel], check=True)
    two_layers(tmp_path / "m.onnx")
    variables = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run([sys.executable, "-c", JOB], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    status, shape, library, sources = json.loads(done.stdout)
    assert (status, shape) == ("verified", [3, 128])
    assert Path(library).is_relative_to(site) and Path(sources).is_relative_to(site)
    assert Path(sources, "vector/one_path.cpp").exists() and (site / "modelport/backends/web/page.html").exists()
