"""One network's contest: build the rivals, search as a user would, judge all alike, and time them side by side."""

import ctypes
import functools
import json
import multiprocessing
import os
import tempfile
import time
from unittest import mock

import limit
import numpy as np
import onnx
from family_cases import catalogue
from family_cases.rivals import RIVALS, TRACT
from rounds import best_ms

import modelport
from modelport.backends.onnx.operator_times import count_products
from modelport.build.reference.outputs.meanings import find_meanings
from modelport.build.reference.outputs.statistics import make_statistics
from modelport.build.verify.tally import Fidelity
from modelport.runtime.bundle.manifest import read_manifest
from modelport.runtime.core.errors import first_line
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import read_case
from modelport.runtime.engines.onnx.kernels import LIBRARY

OURS = "modelport"
_EXACT_DB = 70  # A float graph gives the same answers on all inputs or on none, so a few are enough.
_OUT_OF_REACH = 3  # A rival that is this many times slower than the best is timed only once.


def apart(work, *arguments):
    """In a process of its own, since a rival may crash. Returns whether it ended well."""
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    process.join()
    return process.exitcode == 0


def _folder_of(folder, rival):
    return folder / rival.lower().replace(" ", "-")


def _judging(folder):
    return [read_case(path) for path in sorted((folder / "judging").iterdir())]


def judge(call, folder):
    """The default lossy gate, on calls that no tool has seen. A stream's state is the source's at each call."""
    cases = _judging(folder)
    fidelity = Fidelity(Gate(), make_statistics(cases, find_meanings(cases, {})))
    for number, case in enumerate(cases):
        answers = zip(case.outputs.items(), call(case.inputs), strict=False)
        fidelity.add(case, {name: np.array(got).reshape(want.shape) for (name, want), got in answers})
        if number == 3 and fidelity.snr_db() > _EXACT_DB:
            break
    return {"snr_db": float(fidelity.snr_db()), "problem": fidelity.shortfall()}


def _build_rival(name, folder):
    own = _folder_of(folder, name)
    with (own / "log.txt").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        try:
            RIVALS[name].build(folder, own)
            verdict = judge(RIVALS[name].open(folder, own, 1), folder)
        except Exception as error:
            verdict = {"snr_db": None, "problem": f"it does not run: {first_line(error)[:100]}"}
    (own / "verdict.json").write_text(json.dumps(verdict))


def build_rivals(folder):
    """What is already in the folder is not built again."""
    verdicts = {}
    for name in RIVALS:
        record = _folder_of(folder, name) / "verdict.json"
        record.parent.mkdir(exist_ok=True)
        if not record.exists() and not apart(_build_rival, name, folder):
            record.write_text(json.dumps({"snr_db": None, "problem": "it crashed"}))
        verdicts[name] = json.loads(record.read_text())
    return verdicts


def search(network, data, folder, formats):
    """`optimize` with an empty cache, and at its defaults unless `formats` restrict it."""
    facts = json.loads((folder / "facts.json").read_text())
    source = catalogue.open_source(network, data)[0] if facts["is_module"] else folder / "plain.onnx"
    settings = {"to": formats, "state": facts["state"], "force": True}
    if facts["is_module"]:  # The axes that its ONNX file has.
        given = onnx.load(folder / "plain.onnx").graph.input[0]
        varying = [axis for axis, size in enumerate(given.type.tensor_type.shape.dim) if size.dim_param]
        settings |= {"static": "all", "dynamic": [f"{given.name}:{axis}" for axis in varying]}
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, MODELPORT_CACHE_DIR=cache):
        report = modelport.optimize(source, folder / "samples", folder / "bundle", **settings)
    found = {"chosen": report.chosen, "seconds": time.monotonic() - started, "is_module": facts["is_module"]}
    (entry,) = read_manifest(folder / "bundle").entries.values()
    found["is_dynamic"] = bool(set(entry.signature.axes) - {"batch"})
    (folder / "report.json").write_text(report.to_json())
    (folder / "search.json").write_text(json.dumps(found))


def _open_ours(folder, threads):
    model = modelport.load(folder / "bundle", threads=threads)
    return lambda inputs: list(model(**inputs).values())


def busy_share(folder, threads):
    """Of that many threads' time, the share that the kernels' grids fill with work. It is counted, not timed."""
    call, counts = _open_ours(folder, threads), (ctypes.c_double * 2)()
    count_work = ctypes.CDLL(str(LIBRARY)).modelport_count_work
    count_work(counts)
    call(_judging(folder)[0].inputs)
    count_work(None)
    return counts[0] / counts[1] if counts[1] else None


def race(network, folder, thread_counts):
    """Writes `result.json`."""
    verdicts, inputs = build_rivals(folder), _judging(folder)[0].inputs
    verdicts[OURS] = judge(_open_ours(folder, 1), folder)
    result = json.loads((folder / "search.json").read_text()) | {"verdicts": verdicts, "ms": {}, "least_ms": {}}
    for threads in thread_counts:
        running = [name for name in RIVALS if verdicts[name]["snr_db"] is not None]
        calls = {name: RIVALS[name].open(folder, _folder_of(folder, name), threads) for name in running}
        calls = {name: functools.partial(call, inputs) for name, call in calls.items()}
        times = best_ms(calls, 1, 0.02)
        best = min(times[name] for name in running if not verdicts[name]["problem"])
        kept = [name for name in running if times[name] < _OUT_OF_REACH * best]
        kept += [TRACT] * (network.name in catalogue.NAMED and TRACT in running)
        finalists = {name: calls[name] for name in kept}
        finalists[OURS] = functools.partial(_open_ours(folder, threads), inputs)
        result["ms"][threads] = times | best_ms(finalists, 15, 0.015)
        result["least_ms"][threads] = 1000 * count_products(folder / "plain.onnx", inputs) / limit.int8_rate(threads)
    result["busy"] = {threads: busy_share(folder, threads) for threads in (16, 64)}
    (folder / "result.json").write_text(json.dumps(result, indent=2))
