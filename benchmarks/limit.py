"""The least time that a model could take on this CPU: its multiply-adds, at the rate of the CPU's int8 instructions."""

import functools
import runpy
import subprocess
import tempfile
from pathlib import Path

import subjects

from modelport.runtime.core.tensors import read_case
from modelport.runtime.engines.onnx.kernels import usable_paths

HERE = Path(__file__).parent


@functools.cache
def int8_rate(threads):
    """Multiply-adds a second."""
    build = runpy.run_path(str(HERE.parent / "native" / "build.py"))
    with tempfile.TemporaryDirectory() as folder:
        flags = [*build["FLAGS"], *build["PATHS"][usable_paths()[0]].split()]
        subprocess.run([*build["default_compiler"](), *flags, HERE / "peak.cpp", "-o", f"{folder}/peak"], check=True)
        runs = [subprocess.Popen([f"{folder}/peak"], stdout=subprocess.PIPE) for _ in range(threads)]
        return sum(float(run.communicate()[0]) for run in runs)


def least_ms(subject, calls, threads):
    """For the mean call. Padding is not counted as work."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    model = subjects.load_eager(subject)
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for path in (path for call in calls for path in call.cases):
            model(**{name: torch.from_numpy(array) for name, array in read_case(path).inputs.items()})
    return 1000 * counter.get_total_flops() / 2 / len(calls) / int8_rate(threads)
