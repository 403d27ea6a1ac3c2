"""Run Paddle code in a process of its own: this one may have imported TensorFlow."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from modelport.runtime.core.errors import InputError
from modelport.runtime.engines.paddle.lite_programs import lite_python
from tests.driving import command

NETWORKS = Path(__file__).with_name("networks.py")
PREAMBLE = (
    f"import sys; sys.path.insert(0, {str(NETWORKS.parent)!r})\nimport modelport, networks, numpy as np, paddle\n"
)


def has_lite():
    try:
        return bool(lite_python())
    except InputError:
        return False


needs_lite = pytest.mark.skipif(not has_lite(), reason="needs `modelport env paddle-lite`")


def script(code, cwd):
    program = Path(cwd) / "script.py"
    program.write_text(PREAMBLE + textwrap.dedent(code))
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def exported(source, output, *flags, status=0):
    report = json.loads(command("export", source, "-o", output, "--json", "--budget", 20, *flags, status=status).stdout)
    return {each["name"]: each for each in report["candidates"]}


def statuses(candidates):
    return {name: each["status"] for name, each in candidates.items()}
