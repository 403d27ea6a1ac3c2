"""`optimize` and `export`: check the arguments, then run the search."""

import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, get_args, get_type_hints

from pydantic import TypeAdapter, ValidationError

from modelport.build.core.like import Like, open_like, settings_to_keep
from modelport.build.core.report import Report
from modelport.build.core.request import (
    DEFAULT_BUDGET_SECONDS,
    DEFAULT_OPSET,
    PRECISIONS,
    Request,
    SampleFiles,
    SourceRef,
)
from modelport.build.core.table import Format, backends, lacking_for_gpu, records
from modelport.build.produce import produce
from modelport.build.report.html import render_html
from modelport.build.samples.gather import as_list
from modelport.build.sources.live import Live
from modelport.build.sources.open import check_location
from modelport.build.system.bundles import check_destination
from modelport.build.targets.platforms import find_platform
from modelport.runtime.bundle.manifest import RESTORE
from modelport.runtime.core.errors import InputError, require
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.status import Objective
from modelport.runtime.engines.table import resolve
from modelport.runtime.system.cpu import default_threads
from modelport.runtime.system.gpu import check_device, this_gpu

_OPSETS = range(11, 24)


class Options(TypedDict, total=False):
    """What both functions take. Each is the command's flag of the same name; `params` go to a model file.

    Three have no flag. `synthetic` says that the samples are made up, and so cannot judge a lossy artifact. `check`,
    if false, leaves the artifacts `not-run`. With `keep_parameters`, TorchScript is not frozen.

    `like` is for `optimize` alone, and `with_kernels` for `export`.
    """

    precision: str | Sequence[str] | None
    threads: int | None
    budget: float
    thorough: bool
    like: str | os.PathLike[str] | None
    with_kernels: bool
    opset: int
    max_batch_size: int | None
    workspace: int | None
    valid_targets: str | None
    optimize_out_type: str | None
    force: bool
    task: str | Mapping[str, Any] | None
    tokenizer: str | os.PathLike[str] | None
    entry: str | Sequence[str]
    dynamic: str | Sequence[str]
    static: str | Sequence[str]
    state: str | Sequence[str] | Mapping[str, str]
    chunk_seconds: float | None
    synthetic: bool
    check: bool
    keep_parameters: bool
    params: Mapping[str, Any]
    sample_rate: int | None
    text_column: str | Sequence[str]
    label_column: str | None
    rtol: float | None
    atol: float | None
    min_snr: float
    min_agreement: float
    max_drop: float | None
    max_kl: float | None
    scores: str | Sequence[str]
    exact: bool
    allow_untaken_branches: bool
    embed_samples: bool
    embed_holdout: bool
    target: str | None
    device: str | None
    python: str | os.PathLike[str] | None
    verbose: bool
    progress: Callable[[str], None]


def optimize(
    model: Any,
    samples: Any = None,
    output: str | os.PathLike[str] | None = None,
    *,
    to: str | Sequence[str] | None = None,
    objective: Literal["latency", "throughput", "size"] | None = None,
    **options: Unpack[Options],
) -> Report:
    """Search for the best artifact that passes the gate, and write it as a bundle at `output`.

    `model` is a PyTorch, Keras or Paddle model, a `Model`, or a source as the command takes it. `samples` is a path,
    or an iterable of inputs. The `objective` is latency, or that of the bundle that it is built `like`.

    Raises `InputError` for bad input, and `VerificationError` if nothing passes.
    """
    return build(model, samples, output, to, objective or "", options)


def export(
    model: Any,
    samples: Any = None,
    output: str | os.PathLike[str] | None = None,
    *,
    to: str | Sequence[str] = "onnx",
    **options: Unpack[Options],
) -> Report:
    """Write exactly the formats in `to`, each verified, or nothing. The arguments are those of `optimize`."""
    return build(model, samples, output, to, None, options)


def build(
    model: Any,
    samples: Any,
    output: str | os.PathLike[str] | None,
    to: str | Sequence[str] | None,
    objective: Objective | Literal[""] | None,
    options: Options,
    flags: Sequence[str] = (),
) -> Report:
    """With no `objective`, this is `export`; an empty one is the usual.

    `flags` are a model file's parameters, as typed.
    """
    if unknown := set(options) - set(Options.__annotations__):
        raise InputError(f'Unknown option "{min(unknown)}". A model file\'s parameters go in params={{...}}.')
    if output is None or not os.fspath(output):
        raise InputError('There is no output. Name the bundle to write, as in output="out/".')
    like = _open_like(to, objective, options)
    if like:
        taken: Any = dict(like.taken)
        to, objective = taken.pop("to", to), taken.pop("objective", objective)
        options = options | taken
    request = make_request(to, "latency" if objective == "" else objective, options)
    ref = make_ref(model, samples, options, flags)
    force, destination = options.get("force", False), Path(output).expanduser()
    check_destination(destination, force)
    for path in (ref.location, ref.samples and ref.samples.path):
        if path and Path(path).exists() and Path(path).resolve().is_relative_to(destination.resolve()):
            raise InputError(f"{path} is inside the output {output}, which would be replaced. Choose another output.")
    objects = Live(
        None if ref.location else model, None if ref.samples else as_list(samples), options.get("params", {})
    )
    progress = options.get("progress", lambda _: None)
    with keeping_torch_settings():
        return produce(ref, objects, request, like, destination, force, progress, render_html)


def _open_like(to: str | Sequence[str] | None, objective: str | None, options: Options) -> Like | None:
    if (path := options.get("like")) is None:
        return None
    if objective is None:
        raise InputError("--like is for optimize, which can follow a bundle that export wrote. Use that command.")
    like = open_like(path, {**options, "to": to, "objective": objective})
    kinds: dict[str, Any] = get_type_hints(Options) | {"to": Sequence[str] | str, "objective": Objective}
    for name, value in like.taken.items():
        try:
            TypeAdapter(kinds[name]).validate_python(value, strict=True)
        except ValidationError:
            raise InputError(f'--like: the setting "{name}" in {path} is damaged. {RESTORE}') from None
    return like


def make_ref(model: Any, samples: Any, options: Options, flags: Sequence[str]) -> SourceRef:
    location = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if location is not None:
        check_location(location)
    elif model is None:
        raise InputError("The model is None. Give a PyTorch module, or the path of a model.")
    files = None
    if isinstance(samples, str | os.PathLike):
        if not Path(samples).exists():
            raise InputError(f"The samples {samples} do not exist. Check the path.")
        rate = _within("sample_rate", options.get("sample_rate"), 1, 1e6)
        files = SampleFiles(Path(samples), rate, _listed(options.get("text_column")), options.get("label_column"))
    entries, dynamic, static = (_listed(options.get(name)) for name in ("entry", "dynamic", "static"))
    state = options.get("state")
    pairs = _listed([f"{output}={target}" for output, target in state.items()] if isinstance(state, Mapping) else state)
    seconds = _within("chunk_seconds", options.get("chunk_seconds"), 1e-6)
    synthetic = options.get("synthetic", False)
    given, tokenizer = options.get("task"), options.get("tokenizer")
    task = dict(given) if isinstance(given, Mapping) else given
    ref = SourceRef(location, tuple(flags), entries, files, dynamic, static, pairs, seconds, synthetic)
    tokenizer = os.fspath(tokenizer) if tokenizer else None
    return dataclasses.replace(ref, task=task, tokenizer=tokenizer, device=options.get("device"))


def make_request(to: str | Sequence[str] | None, objective: Objective | None, options: Options) -> Request:
    known = records(Format)
    formats = _chosen("--to", to, known)
    precisions = _chosen("--precision", options.get("precision"), PRECISIONS)
    if options.get("exact"):
        if set(precisions) - {"fp32"}:
            raise InputError(f"--exact rules out --precision {','.join(precisions)}. Drop one of them.")
        precisions = ("fp32",)
    if not options.get("check", True) and (objective is not None or set(precisions) - {"fp32"}):
        raise InputError("check=False is for export in fp32 only: anything else is chosen by the checks. Drop it.")
    if options.get("with_kernels") and (objective is not None or "onnx" not in formats):
        raise InputError("--with-kernels is for export --to onnx. optimize tries the kernels by itself. Drop it.")
    if options.get("with_kernels") and "fp16" in precisions:
        raise InputError("The kernels have no fp16. With --with-kernels, choose from fp32, bf16, int8 and int4.")
    if objective is None and not formats:
        raise InputError(f"--to names no format. Choose from {', '.join(known)}.")
    _check_device(options, [known[name] for name in formats], precisions)
    for format in formats:
        if known[format].gpu and (missing := lacking_for_gpu(known[format], here=not options.get("python"))):
            raise InputError(f"The format {format} needs {missing}. For the CPU, use --to onnx.")
        for need in () if options.get("python") else known[format].engine.needs:
            require(need.module, need.extra, f"The format {format}")
        lacking = [each for each in precisions if each not in known[format].precisions]
        if lacking and (objective is None or (len(formats) == 1 and len(lacking) == len(precisions))):
            raise InputError(f"{format} has no {lacking[0]}. It has {', '.join(known[format].precisions)}.")
    if objective is not None and objective not in get_args(Objective):
        raise InputError(f'--objective "{objective}" is unknown. Choose from {", ".join(get_args(Objective))}.')
    gate = Gate(
        _within("rtol", options.get("rtol"), 0),
        _within("atol", options.get("atol"), 0),
        _within("min_snr", options.get("min_snr", Gate.min_snr), 0, 200),
        _within("min_agreement", options.get("min_agreement", Gate.min_agreement), 0, 1),
        _within("max_drop", options.get("max_drop"), 0, 1),
        _listed(options.get("scores")),
        _within("max_kl", options.get("max_kl"), 0),
    )
    python = options.get("python")
    request = Request(
        search=objective is not None,
        threads=_within("threads", options.get("threads"), 1, 1024) or default_threads(),
        formats=formats,
        precisions=precisions,
        objective=objective or "latency",
        gate=gate,
        budget=_within("budget", options.get("budget", DEFAULT_BUDGET_SECONDS), 1),
        opset=_within("opset", options.get("opset", DEFAULT_OPSET), _OPSETS[0], _OPSETS[-1]),
        allow_untaken_branches=options.get("allow_untaken_branches", False),
        embed_samples=options.get("embed_samples", False),
        python=os.fspath(python) if python else None,
        verbose=options.get("verbose", False),
        max_batch_size=_count("max_batch_size", options.get("max_batch_size"), 2**31 - 1),
        workspace=_count("workspace", options.get("workspace"), 2**60),
        check=options.get("check", True),
        valid_targets=options.get("valid_targets"),
        optimize_out_type=options.get("optimize_out_type"),
        thorough=options.get("thorough", False),
        has_own_opset="opset" in options,
        has_own_budget="budget" in options,
        platform=_platform(options.get("target"), formats, precisions),
        embed_holdout=options.get("embed_holdout", False),
        keep_parameters=options.get("keep_parameters", False),
        with_kernels=options.get("with_kernels", False),
        device=options.get("device"),
        settings=settings_to_keep({**options, "to": formats}),
    )
    for backend in backends():
        if backend.check_request:
            request = resolve(backend.check_request)(request)
    return request


def _check_device(options: Options, formats: Sequence[Format], precisions: Sequence[str]) -> None:
    device = options.get("device")
    if device is not None:
        check_device(device)
    if device == "cuda" and options.get("target"):
        raise InputError("--device cuda needs this machine's GPU, which --target rules out. Drop one of them.")
    for format in formats:
        if device == "cuda" and not (format.gpu or format.gpu_optional):
            raise InputError(f"{format.name} runs only on the CPU. Drop --device cuda, or use --to pt2.")
        if device == "cpu" and format.gpu:
            raise InputError(f"{format.name} runs only on a GPU. Drop --device cpu, or use --to onnx.")
    if "tf32" in precisions and device == "cpu":
        raise InputError("--precision tf32 needs a GPU, which --device cpu rules out. Drop one of them.")
    has_tf32 = not formats or any("tf32" in format.precisions for format in formats)
    if "tf32" in precisions and has_tf32 and (missing := this_gpu().missing):
        raise InputError(f"--precision tf32 needs {missing}. Drop it.")


def _platform(target: str | None, formats: Sequence[str], precisions: Sequence[str]) -> str | None:
    if target is None:
        return None
    platform = find_platform(target)
    if others := [format for format in formats if format not in platform.formats]:
        raise InputError(
            f"--target {platform.name} cannot verify {others[0]}. Use --to {','.join(platform.formats)}, or drop it."
        )
    if "tf32" in precisions:
        raise InputError(f"--precision tf32 needs a GPU, which --target {platform.name} rules out. Drop one of them.")
    return platform.name


def _listed(value: Any) -> tuple[str, ...]:
    words = [value] if isinstance(value, str) else value or ()
    return tuple(dict.fromkeys(part.strip() for word in words for part in word.split(",") if part.strip()))


def _chosen(flag: str, value: Any, choices: Iterable[str]) -> tuple[str, ...]:
    chosen = _listed([word.lower() for word in _listed(value)])
    for word in chosen:
        if word not in choices:
            raise InputError(f'{flag} "{word}" is unknown. Choose from {", ".join(choices)}.')
    return chosen


def _within(name: str, value: Any, low: float, high: float = math.inf) -> Any:
    if value is not None and not (isinstance(value, int | float) and math.isfinite(value) and low <= value <= high):
        span = f"{low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"--{name.replace('_', '-')} is {value}. Give a number {span}.")
    return value


def _count(name: str, value: Any, high: int) -> int | None:
    if _within(name, value, 1, high) is not None and value != int(value):
        raise InputError(f"--{name.replace('_', '-')} is {value}. Give a whole number.")
    return value and int(value)


@contextlib.contextmanager
def keeping_torch_settings() -> Iterator[None]:
    """A model that is exported in this process must not leave the caller's thread count or random state changed."""
    torch = sys.modules.get("torch")
    threads, state = (torch.get_num_threads(), torch.get_rng_state()) if torch else (0, None)
    try:
        yield
    finally:
        if torch:
            torch.set_num_threads(threads)
            torch.set_rng_state(state)
