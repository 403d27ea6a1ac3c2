"""Bring a source or a bundle into the graph that a prediction is for."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import onnx
import onnx_ir as ir

from modelport.backends.onnx.costs import MIXED_NAME, PLAIN_NAME
from modelport.backends.onnx.kernels.choices import fastest_wide_on, int8_on
from modelport.backends.onnx.source import declared_signature, read_graph
from modelport.build.api import Options, keeping_torch_settings, make_ref, make_request
from modelport.build.core.request import SampleFiles
from modelport.build.encoders.encoder import Encoder
from modelport.build.samples import gather
from modelport.build.search.loop import LEAST_GAIN
from modelport.build.sources.layout import by_name
from modelport.build.sources.live import Live
from modelport.latency import int8
from modelport.latency.graph import Sessions, fix_shapes, has_own_operators
from modelport.latency.graph_only import as_onnx
from modelport.latency.kernel import Kernel
from modelport.latency.lowering import as_expected
from modelport.latency.own_operators import PREFIX, in_arithmetic
from modelport.latency.paddle_kernels import plain
from modelport.latency.predict import Estimator
from modelport.latency.profile import ONNX_RUNTIME, DeviceProfile
from modelport.latency.sizes import choose_shapes
from modelport.runtime.bundle.checks import check_artifact
from modelport.runtime.bundle.manifest import ArtifactRecord
from modelport.runtime.bundle.open import Bundle, is_bundle, open_bundle
from modelport.runtime.core.errors import InputError, StepError, first_line
from modelport.runtime.engines.onnx.kernels import why_no_kernels
from modelport.runtime.engines.runner import KERNELS
from modelport.runtime.model.load import default_entry


class GraphOptions(TypedDict, total=False):
    """`shapes` maps inputs' names to their shapes. The rest are as for `export`."""

    shapes: Mapping[str, Sequence[int]]
    precision: str | None
    entry: str | None
    params: Mapping[str, Any]
    sample_rate: int | None
    text_column: str | Sequence[str]
    python: str | os.PathLike[str] | None
    progress: Callable[[str], None]


@dataclass(frozen=True)
class Graph:
    """A model as its kernels, at the input shapes in `shapes`.

    If the `artifact` is only a guess at what a search would choose, `others` are the best and the worst that it might.
    """

    kernels: tuple[Kernel, ...]
    shapes: dict[str, list[int]]
    artifact: str = PLAIN_NAME
    others: tuple[tuple[Kernel, ...], ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Prepared:
    """A graph, with its model at fixed sizes, and the folder of that model's external data."""

    graph: Graph
    proto: onnx.ModelProto
    weights: Path | None


@contextlib.contextmanager
def prepared(
    estimator: Estimator, model: Any, samples: Any, options: GraphOptions, flags: Sequence[str] = ()
) -> Iterator[Prepared]:
    if unknown := set(options) - set(GraphOptions.__annotations__):
        raise InputError(f'Unknown option "{min(unknown)}". A model file\'s parameters go in params={{...}}.')
    if (precision := str(options.get("precision") or "").lower()) not in ("", "fp32", "int8"):
        raise InputError(f'--precision "{precision}" cannot be predicted. Choose from fp32, int8.')
    location = Path(model).expanduser() if isinstance(model, str | os.PathLike) else None
    kernels_path, notes = _kernels_path(estimator.profile, precision)
    with tempfile.TemporaryDirectory(prefix="modelport-") as folder:
        path, sampled, bundle, name = location, None, None, PLAIN_NAME
        if location and is_bundle(location):
            bundle = open_bundle(location)  # An archive's files last as long as it does.
            record = _artifact_in(bundle, with_kernels=kernels_path is not None and not precision)
            path, name = _file_of(bundle, record, options.get("entry")), record.name
            notes += _about(bundle, record, estimator.profile) if kernels_path and not precision else ()
        elif not isinstance(model, onnx.ModelProto) and not (location and location.suffix.lower() == ".onnx"):
            path, sampled = _exported(model, samples, options, flags, Path(folder))
        elif flags:
            raise InputError(f"Unknown option {flags[0]}. Only a model file (.py) adds its own.")
        elif location and not location.exists():
            raise InputError(f"{location} does not exist. Check the path of the model.")
        signature = declared_signature(read_graph(path)[0] if path else ir.from_proto(model))
        if sampled is None:
            sampled = {} if samples is None else _first_shapes(samples, signature, options)
        shapes = choose_shapes(signature, options.get("shapes", {}), sampled)
        proto = onnx.ModelProto.FromString(path.read_bytes() if path else model.SerializeToString())
        weights = path and path.absolute().parent
        is_final = int8.is_quantized(proto) or has_own_operators(proto) or (bundle is not None and not precision)
        if is_final and bundle is None:
            name = MIXED_NAME if has_own_operators(proto) else "onnx-int8"
        found = _as_it_is(estimator, proto, weights, Graph((), shapes, name, notes=notes))
        if kernels_path and not is_final:
            (scratch := Path(folder) / "kernels").mkdir()
            if path is None:
                onnx.save(model, path := scratch / "source.onnx")
            lowered = _with_kernels(estimator, found, path, scratch, all_int8=precision == "int8")
            is_final, found = lowered.proto is not proto, lowered
        if precision == "int8" and not is_final:
            (int8.as_static if int8.is_convolutional(proto) else int8.as_dynamic)(proto)
            found = _as_it_is(estimator, proto, weights, dataclasses.replace(found.graph, artifact="onnx-int8"))
        yield found


def _kernels_path(profile: DeviceProfile, precision: str) -> tuple[str | None, tuple[str, ...]]:
    """The instruction set to predict modelport's kernels in, if they are wanted and known; and else any warning."""
    if precision == "fp32" or not any(kind.startswith(PREFIX) for kind in profile.tables):
        return None, ()
    if reason := why_no_kernels():
        return None, (f"This is for ONNX Runtime's own operators, since {reason}.",)
    return profile.kernels_path, ()


def _as_it_is(estimator: Estimator, proto: onnx.ModelProto, weights: Path | None, graph: Graph) -> Prepared:
    profile = estimator.profile
    fix_shapes(proto, graph.shapes)
    sessions = Sessions(1, profile.block > 0, own_threads=int(_kernels_path(profile, "")[0] is not None))
    try:
        kernels = sessions.kernels(proto, weights)
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot open the model at these sizes: {first_line(error)}") from error
    found = tuple(kernels if profile.runtime == ONNX_RUNTIME else map(plain, kernels))
    return Prepared(dataclasses.replace(graph, kernels=found), proto, weights)


def _with_kernels(estimator: Estimator, exact: Prepared, source: Path, folder: Path, all_int8: bool) -> Prepared:
    """The kernels' mix, unless it is to compete with the `exact` graph and would lose, as a search has it."""
    path, graph = str(estimator.profile.kernels_path), dataclasses.replace(exact.graph, artifact=MIXED_NAME)
    try:
        if (proto := as_expected(source, folder, path, all_int8)) is None:
            return exact
        mixed = _as_it_is(estimator, proto, folder, graph)
    except (InputError, StepError) as error:
        note = f"modelport's kernels were left out, since they do not run it on made-up inputs: {first_line(error)}"
        return dataclasses.replace(exact, graph=dataclasses.replace(exact.graph, notes=(*graph.notes, note)))
    if all_int8:
        return mixed

    def total(kernels: Sequence[Kernel]) -> float:
        return float(estimator.times(kernels)[0].sum())

    narrow, wide = (
        tuple(in_arithmetic(kernel, each) for kernel in mixed.graph.kernels)
        for each in (int8_on(path), fastest_wide_on(path))
    )
    winner = mixed if LEAST_GAIN * total(mixed.graph.kernels) <= total(exact.graph.kernels) else exact
    others = narrow, min(wide, exact.graph.kernels, key=total)
    return dataclasses.replace(winner, graph=dataclasses.replace(winner.graph, others=others))


def _artifact_in(bundle: Bundle, with_kernels: bool) -> ArtifactRecord:
    graphs = [each for each in bundle.manifest.artifacts if each.format == "onnx"]
    if with_kernels and graphs:
        return min(graphs, key=lambda each: each.name != bundle.manifest.default)
    if (record := next((each for each in graphs if not each.options.get(KERNELS)), None)) is None:
        way_out = "Give the source model" + ", or calibrate again for modelport's kernels" * bool(graphs)
        raise InputError(f"The bundle has no ONNX artifact in operators that this prediction can cover. {way_out}.")
    return record


def _about(bundle: Bundle, record: ArtifactRecord, profile: DeviceProfile) -> tuple[str, ...]:
    if record.name != bundle.manifest.default:
        return (f"This is for {record.name}. A profile knows nothing of the default, {bundle.manifest.default}.",)
    threads = record.options.get("threads", profile.threads)
    note = f"This is for {profile.threads} threads, but {record.name} uses {threads}."
    return () if threads == profile.threads else (note,)


def _file_of(bundle: Bundle, record: ArtifactRecord, entry: str | None) -> Path:
    if (entry := entry or default_entry(list(record.files))) not in record.files:
        raise InputError(f"Pick an entry with --entry. The bundle has {', '.join(record.files)}.")
    check_artifact(bundle, record, with_golden=False)
    return bundle.folder / record.files[entry]


def _exported(
    model: Any, samples: Any, options: GraphOptions, flags: Sequence[str], folder: Path
) -> tuple[Path, Mapping[str, Sequence[int]]]:
    shared: Any = {name: value for name, value in options.items() if name not in ("shapes", "precision")}
    settings: Options = shared
    ref, request = make_ref(model, samples, settings, flags), make_request("onnx", None, settings)
    objects = Live(
        None if ref.location else model, None if ref.samples else gather.as_list(samples), options.get("params", {})
    )
    with keeping_torch_settings():
        return as_onnx(ref, objects, request, folder, options.get("progress", lambda _: None))


def _first_shapes(samples: Any, signature: Any, options: GraphOptions) -> dict[str, Sequence[int]]:
    encoder, names = Encoder(), signature.input_names
    if isinstance(samples, str | os.PathLike):
        found = iter(gather.from_files(SampleFiles(Path(samples), options.get("sample_rate")), encoder.sample_rate))
    else:
        found = gather.from_objects(gather.as_list(samples), "forward", ["forward"], ordered=True)
    if (first := next(found, None)) is None:
        raise InputError("There are no samples. Give at least one.")
    return {
        name: array.shape for name, array in by_name(first.name, encoder.encode(first, names, signature), names).items()
    }
