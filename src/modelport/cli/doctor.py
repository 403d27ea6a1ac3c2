"""`modelport doctor`."""

import importlib
import sys
from typing import Any

from modelport.cli import flags
from modelport.cli.output import print_json, print_table, say
from modelport.core.errors import ModelportError, StepError, install_hint, is_installed


def version_of(module: str) -> str:
    """A task: a library that is installed can still crash on import."""
    return str(getattr(importlib.import_module(module), "__version__", "installed")).partition("-")[0]


def _gpu_problem(runtime: str) -> str | None:
    from modelport.search.artifact_tasks import gpu_library
    from modelport.system.worker import Worker

    try:
        with Worker("doctor") as worker:
            worker.limited(120).call(gpu_library, runtime)
    except ModelportError as error:
        return str(error)
    return None


def _lite_problem() -> str | None:
    from modelport.backends.paddle.lite.programs import lite_python

    try:
        lite_python()
    except ModelportError as error:
        return str(error)
    return None


def doctor(as_json: flags.Json = False) -> None:
    """Which formats can be written and run here, and what is missing."""
    from modelport.core.cpu import default_threads, this_cpu
    from modelport.core.gpu import lacking_for_gpu, this_gpu
    from modelport.core.table import (
        ONNXSCRIPT,
        PADDLE,
        PADDLE2ONNX,
        TENSORFLOW,
        TF2ONNX,
        TORCH,
        Format,
        Need,
        Step,
        records,
    )
    from modelport.system.worker import Worker

    readers = {
        "PyTorch, TorchScript and .pt2 models": (TORCH, ONNXSCRIPT),
        "Hugging Face models": (TORCH, Need("transformers", "hf")),
        "Keras models and SavedModels": (TENSORFLOW, TF2ONNX),
        "Paddle Layers and inference models": (PADDLE, PADDLE2ONNX),
        "ONNX models": (),
        "audio samples": (Need("soundfile", "audio"), Need("soxr", "audio")),
        "image samples": (Need("PIL", "vision"),),
    }
    formats, steps = records(Format), records(Step).values()
    needs = [Need("onnxruntime", "onnx"), *(n for each in (*formats.values(), *steps) for n in each.needs)]
    versions: dict[str, str] = {}
    problems: dict[str, str] = {}
    with Worker("doctor") as usual, Worker("doctor") as apart:  # Paddle crashes when it comes after TensorFlow.
        for need in dict.fromkeys([*needs, *(n for each in readers.values() for n in each)]):
            if not is_installed(need.module):
                problems[need.module] = f"needs {need.module}: {install_hint(need.extra)}"
                continue
            try:
                worker = apart if need.extra == "paddle" else usual
                versions[need.module] = worker.limited(120).call(version_of, need.module)
            except StepError as error:
                problems[need.module] = f"{need.module} is installed, but importing it fails: {error}"

    def missing(wanted: Any) -> str | None:
        return next((problems[need.module] for need in wanted if need.module in problems), None)

    report: dict[str, Any] = {"cpu": str(this_cpu()), "threads": default_threads(), "versions": versions}
    report["formats"] = {}
    for name, format in formats.items():
        routes = [missing(step.needs) for step in steps if step.gives == name != step.takes]
        to_run = missing(format.needs) or (problems.get("onnxruntime") if name == "onnx" else None)
        report["formats"][name] = {
            "write": None in routes,
            "run": not to_run,
            "missing": to_run or (routes[0] if all(routes) else None),
        }
        if name == "paddle-lite" and (problem := _lite_problem()):
            report["formats"][name] = {"write": False, "run": False, "missing": problem}
        if format.gpu:
            lacks = lacking_for_gpu(format)
            problem = f"needs {lacks}" if lacks else _gpu_problem(format.runtime)
            report["formats"][name] = {"write": not problem, "run": not problem, "missing": problem}
    gpu = this_gpu()
    problem = f"needs {gpu.missing}" if gpu.missing else _gpu_problem("onnxruntime")
    report["gpu"] = {"name": gpu.name, "onnx": not problem, "missing": problem}
    report["reads"] = {
        name: {"available": not missing(wanted), "missing": missing(wanted)} for name, wanted in readers.items()
    }
    if as_json:
        print_json(report)
        return
    word = {True: "yes", False: "no"}
    say(f"{report['cpu']}, {report['threads']} threads, Python {sys.version.split()[0]}")
    if gpu.name:
        say(f"{gpu.name}. {problem or 'ONNX Runtime can use it.'}")
    say(", ".join(f"{name} {version}" for name, version in versions.items()) + "\n")
    rows = [[n, word[f["write"]], word[f["run"]], f["missing"] or ""] for n, f in report["formats"].items()]
    print_table([["format", "write", "run", ""], *rows])
    say()
    print_table(
        [["reads", "", ""], *([n, word[r["available"]], r["missing"] or ""] for n, r in report["reads"].items())]
    )
    if this_cpu().saturates_int8:
        say("\nThis CPU has no VNNI, so int8 weights get a narrower range, against saturation.")
    if not this_cpu().has_bf16:
        say("This CPU has no bf16 instructions, so OpenVINO bf16 artifacts are written as not-run.")
