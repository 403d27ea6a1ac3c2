import subprocess
import sys

import pytest

from tests.driving import ROOT

pytestmark = pytest.mark.slow


def test_a_share_of_the_gates_benchmark_verifies_nothing_harmful_and_refuses_nothing_sound():
    command = [sys.executable, ROOT / "benchmarks/gate.py", "--models", "7"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    harmful, verified, sound, refused = map(int, done.stdout.splitlines()[-1].split("|")[2:6])
    assert (verified, refused) == (0, 0) and min(harmful, sound) > 30
