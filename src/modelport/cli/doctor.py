"""`modelport doctor`."""

import importlib
import sys
from typing import Any

from modelport.build.core.table import Format, Step, backends, records
from modelport.cli import flags
from modelport.cli.output import print_json, print_table
from modelport.runtime.cli.output import say
from modelport.runtime.core.errors import ModelportError, StepError, is_installed
from modelport.runtime.engines.table import Need, resolve

_NOT_RUN = "modelport's GPU code has not been run on a GPU. Run benchmarks/gpu.py on yours before you rely on it."
_SAMPLE_READERS = {
    "audio samples": (Need("av", "audio"), Need("soxr", "audio")),
    "image samples": (Need("PIL", "vision"),),
    "text for predict": (Need("tokenizers", "text"),),
    "Parquet samples": (Need("pyarrow", "parquet"),),
}


def version_of(module: str) -> str:
    """A task: a library that is installed can still crash on import."""
    return str(getattr(importlib.import_module(module), "__version__", "installed")).partition("-")[0]


def _gpu_problem(runtime: str) -> str | None:
    from modelport.build.workers.artifact_tasks import gpu_library
    from modelport.runtime.rpc.worker import Worker

    try:
        with Worker("doctor") as worker:
            worker.limited(120).call(gpu_library, runtime)
    except ModelportError as error:
        return str(error)
    return None


def _problem_of(check: str) -> str | None:
    try:
        resolve(check)()
    except ModelportError as error:
        return str(error)
    return None


def _base_need(format: Format) -> tuple[Need, ...]:
    """A runtime that comes with modelport itself is not among a format's needs, but can be broken all the same."""
    return (
        (Need(format.runtime, format.name),) if format.runtime.isidentifier() and is_installed(format.runtime) else ()
    )


def _kernels(format: Format) -> dict[str, str | None]:
    module = resolve(format.engine.kernels)
    if missing := module.why_no_kernels():
        return {"path": None, "library": None, "missing": missing}
    return {"path": module.chosen_path(), "library": str(module.LIBRARY), "missing": None}


def doctor(as_json: flags.Json = False) -> None:
    """Which formats can be written and run here, and what is missing."""
    from modelport.build.core.table import lacking_for_gpu
    from modelport.runtime.rpc.worker import Worker
    from modelport.runtime.system.cpu import default_threads, this_cpu
    from modelport.runtime.system.gpu import this_gpu

    readers = {name: needs for backend in backends() for name, needs in backend.reads.items()} | _SAMPLE_READERS
    formats, steps = records(Format), records(Step).values()
    to_run = {name: format.engine.needs or _base_need(format) for name, format in formats.items()}
    needs = [need for each in (*to_run.values(), *(step.needs for step in steps)) for need in each]
    versions: dict[str, str] = {}
    problems: dict[str, str] = {}
    with Worker("doctor") as usual, Worker("doctor") as apart:
        for need in dict.fromkeys([*needs, *(n for each in readers.values() for n in each)]):
            if not is_installed(need.module):
                problems[need.module] = need.lack
                continue
            try:
                worker = apart if need.apart else usual
                versions[need.module] = worker.limited(120).call(version_of, need.module)
            except StepError as error:
                problems[need.module] = f"{need.module} is installed, but importing it fails: {error}"

    def missing(wanted: Any) -> str | None:
        return next((problems[need.module] for need in wanted if need.module in problems), None)

    report: dict[str, Any] = {"cpu": str(this_cpu()), "threads": default_threads(), "versions": versions}
    report["formats"] = {}
    for name, format in formats.items():
        routes = [missing(step.needs) for step in steps if step.gives == name != step.takes]
        lacking = missing(to_run[name])
        obstacle = lacking or (routes[0] if all(routes) else None)
        report["formats"][name] = {"write": None in routes, "run": not lacking, "missing": obstacle}
        if format.check and (problem := _problem_of(format.check)):
            report["formats"][name] = {"write": False, "run": False, "missing": problem}
        if format.gpu:
            lacks = lacking_for_gpu(format)
            problem = f"needs {lacks}" if lacks else _gpu_problem(format.runtime)
            report["formats"][name] = {"write": not problem, "run": not problem, "missing": problem}
    gpu = this_gpu()
    on_gpu = {
        name: f"needs {gpu.missing}" if gpu.missing else _gpu_problem(format.runtime)
        for name, format in formats.items()
        if format.gpu_optional
    }
    usable = {name: not problem for name, problem in on_gpu.items()}
    report["gpu"] = {"name": gpu.name, **usable, "missing": next(filter(None, on_gpu.values()), None), "note": _NOT_RUN}
    report["reads"] = {
        name: {"available": not missing(wanted), "missing": missing(wanted)} for name, wanted in readers.items()
    }
    report["kernels"] = kernels = _kernels(next(format for format in formats.values() if format.engine.kernels))
    if as_json:
        print_json(report)
        return
    word = {True: "yes", False: "no"}
    say(f"{report['cpu']}, {report['threads']} threads, Python {sys.version.split()[0]}")
    if gpu.name:
        say(f"{gpu.name}. Of the formats that also run on a CPU:")
        for name, problem in on_gpu.items():
            say(f"  {name}: {problem or 'it can use the GPU.'}")
    say(", ".join(f"{name} {version}" for name, version in versions.items()) + "\n")
    rows = [[n, word[f["write"]], word[f["run"]], f["missing"] or ""] for n, f in report["formats"].items()]
    print_table([["format", "write", "run", ""], *rows])
    say()
    print_table(
        [["reads", "", ""], *([n, word[r["available"]], r["missing"] or ""] for n, r in report["reads"].items())]
    )
    if kernels["missing"]:
        say(f"\n{kernels['missing']}. Without them, the fastest artifacts take about half as long again.")
    else:
        say(f"\nmodelport's kernels use {kernels['path']}. Their library is {kernels['library']}")
    say(_NOT_RUN)
    if this_cpu().saturates_int8:
        say("This CPU has no VNNI, so int8 weights get a narrower range, against saturation.")
    if not this_cpu().has_bf16:
        say("This CPU has no bf16 instructions, so OpenVINO bf16 artifacts are written as not-run.")
