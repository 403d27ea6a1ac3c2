"""ONNX's own operator tests, through `export`. Each that ONNX Runtime passes has to come out right.

python benchmarks/onnx_operators.py [--share 0.1] [--only NAME ...] [--jobs 2]
"""

import argparse
import collections
import concurrent.futures
import os
import tempfile
import warnings
import zlib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import modelport
from modelport.runtime.core.errors import first_line
from modelport.runtime.core.nesting import flatten_inputs


def all_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def in_share(name, share):
    return zlib.crc32(name.encode()) % 1000 < 1000 * share


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return (
        [_plain(item) for item in value] if isinstance(value, list) else value if value is None else np.asarray(value)
    )


def named(case):
    """Its inputs, and its outputs under the names that a bundle gives them."""
    graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
    given = {value.name: _plain(each) for value, each in zip(graph.input, inputs, strict=False)}
    return given, flatten_inputs({value.name: _plain(each) for value, each in zip(graph.output, outputs, strict=True)})


def is_right(got, wanted, case):
    def is_same(ours, theirs):
        if ours.shape != theirs.shape:
            return False
        if theirs.dtype.kind in "OU":
            return ours.tolist() == theirs.tolist()
        return ours.dtype == theirs.dtype and np.allclose(ours, theirs, case.rtol, case.atol, equal_nan=True)

    return list(got) == list(wanted) and all(is_same(got[name], array) for name, array in wanted.items())


def runtime_passes(case):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        inputs, wanted = named(case)
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
        results = zip(session.get_outputs(), session.run(None, inputs), strict=True)
        return is_right(flatten_inputs({port.name: value for port, value in results}), wanted, case)
    except Exception:
        return False


def through_export(case):
    """None if it is right. Otherwise what is wrong."""
    inputs, wanted = named(case)

    class Unsendable(dict):
        """Such samples keep the source in this process, which saves starting a worker each time."""

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(case.model, path := Path(folder) / "model.onnx")
        try:
            modelport.export(path, [Unsendable(inputs)], Path(folder) / "out", threads=1, budget=1)
            got = modelport.load(Path(folder) / "out")(**inputs)
        except modelport.ModelportError as error:
            return f"refused: {' '.join(str(error).split())[:400]}"
        except Exception as error:
            return f"crashed: {first_line(error)}"
    return None if is_right(got, wanted, case) else "wrong"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--share", type=float, default=1.0)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    every = all_cases()
    chosen = [every[name] for name in arguments.only or every if in_share(name, arguments.share)]
    passed, counts = list(filter(runtime_passes, chosen)), collections.Counter()
    print(f"ONNX Runtime passes {len(passed)} of {len(chosen)}.", flush=True)
    with tempfile.TemporaryDirectory() as cache, concurrent.futures.ProcessPoolExecutor(arguments.jobs) as pool:
        os.environ["MODELPORT_CACHE_DIR"] = cache
        for case, problem in zip(passed, pool.map(through_export, passed), strict=True):
            counts[(problem or "right").partition(":")[0]] += 1
            if problem:
                print(f"{case.name} {problem}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))


if __name__ == "__main__":
    main()
