"""`LatencyPredictor`: a model's latency on a device, from that device's profile."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, Unpack, get_args

import onnx
import onnx_ir as ir

from modelport.backends.onnx.source import declared_signature, read_graph
from modelport.build.api import Options, keeping_torch_settings, make_ref, make_request
from modelport.build.core.request import SampleFiles
from modelport.build.encoders.encoder import Encoder
from modelport.build.samples import gather
from modelport.build.sources.layout import by_name
from modelport.build.sources.live import Live
from modelport.latency import int8
from modelport.latency.download import open_profile
from modelport.latency.evaluate import present_pace
from modelport.latency.graph import Sessions, channel_block, fix_shapes
from modelport.latency.graph_only import as_onnx
from modelport.latency.kernel import Kernel
from modelport.latency.paddle_kernels import plain
from modelport.latency.predict import Estimator, Method, Prediction
from modelport.latency.profile import ONNX_RUNTIME
from modelport.latency.reference import Pace
from modelport.latency.sizes import choose_shapes
from modelport.runtime.bundle.checks import check_artifact
from modelport.runtime.bundle.open import Bundle, is_bundle, open_bundle
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.engines.runner import KERNELS
from modelport.runtime.model.load import default_entry


class GraphOptions(TypedDict, total=False):
    """`shapes` maps inputs' names to their shapes. The rest are as for `export`."""

    shapes: Mapping[str, Sequence[int]]
    precision: str
    entry: str | None
    params: Mapping[str, Any]
    sample_rate: int | None
    text_column: str | Sequence[str]
    python: str | os.PathLike[str] | None
    progress: Callable[[str], None]


@dataclass(frozen=True)
class Graph:
    """A model as its kernels, at the input shapes in `shapes`."""

    kernels: tuple[Kernel, ...]
    shapes: dict[str, list[int]]


class LatencyPredictor:
    """`profile` is a device profile's path or URL, and `sha256` is the checksum that it has to have."""

    def __init__(self, profile: str | os.PathLike[str], sha256: str | None = None) -> None:
        self._estimator = Estimator(open_profile(profile, sha256))
        self._pace: Pace | None = None
        self._notes: list[str] = []
        if self._estimator.profile.block not in (0, channel_block()):
            self._notes.append(
                "This machine lays convolutions out otherwise than the profile's does, so their kernels may differ. "
                "Predict on a CPU of the same family."
            )

    def load(self, model: Any, samples: Any = None, **options: Unpack[GraphOptions]) -> Graph:
        """Find the kernels of a source as `export` takes it, of a bundle, or of an `onnx.ModelProto`."""
        return load_graph(self, model, samples, options)

    def predict(
        self, model: Any, samples: Any = None, *, method: Method = "regressor", **options: Unpack[GraphOptions]
    ) -> Prediction:
        """`model` is what `load` takes, or what it gave. With the method `table`, only look-up is used."""
        if method not in get_args(Method):
            raise InputError(f'--method "{method}" is unknown. Choose from {", ".join(get_args(Method))}.')
        if isinstance(model, Graph) and (options or samples is not None):
            raise InputError("The graph is loaded already. Give its samples and options to load().")
        graph = model if isinstance(model, Graph) else self.load(model, samples, **options)
        prediction = self._estimator.predict(graph.kernels, method, self._pace)
        return dataclasses.replace(prediction, warnings=(*prediction.warnings, *self._notes))

    def rescale(self) -> None:
        """Time the reference networks here for a second. Later predictions are for the machine's present speed."""
        with tempfile.TemporaryDirectory(prefix="modelport-") as folder:
            self._pace = present_pace(self._estimator.profile, Path(folder))


def load_graph(
    predictor: LatencyPredictor, model: Any, samples: Any, options: GraphOptions, flags: Sequence[str] = ()
) -> Graph:
    """`flags` are a model file's parameters, as typed."""
    with prepared(model, samples, options, flags) as parts:
        return graph_of(predictor._estimator, *parts)


def graph_of(estimator: Estimator, proto: onnx.ModelProto, weights: Path | None, shapes: dict[str, list[int]]) -> Graph:
    profile = estimator.profile
    try:
        kernels = Sessions(1, blocked=profile.block > 0).kernels(proto, weights)
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot open the model at these sizes: {first_line(error)}") from error
    return Graph(tuple(kernels if profile.runtime == ONNX_RUNTIME else map(plain, kernels)), shapes)


@contextlib.contextmanager
def prepared(
    model: Any, samples: Any, options: GraphOptions, flags: Sequence[str] = ()
) -> Iterator[tuple[onnx.ModelProto, Path | None, dict[str, list[int]]]]:
    """The graph at fixed sizes and in the precision asked for; the folder of its external data; and those sizes."""
    if unknown := set(options) - set(GraphOptions.__annotations__):
        raise InputError(f'Unknown option "{min(unknown)}". A model file\'s parameters go in params={{...}}.')
    if (precision := str(options.get("precision", "fp32")).lower()) not in ("fp32", "int8"):
        raise InputError(f'--precision "{precision}" cannot be predicted. Choose from fp32, int8.')
    location = Path(model).expanduser() if isinstance(model, str | os.PathLike) else None
    with tempfile.TemporaryDirectory(prefix="modelport-") as folder:
        path, sampled, bundle = location, None, None
        if location and is_bundle(location):
            bundle = open_bundle(location)  # An archive's files last as long as it does.
            path = _graph_in(bundle, options.get("entry"))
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
        fix_shapes(proto, shapes)
        if precision == "int8" and not int8.is_quantized(proto):
            (int8.as_static if int8.is_convolutional(proto) else int8.as_dynamic)(proto)
        yield proto, path and path.absolute().parent, shapes


def _graph_in(bundle: Bundle, entry: str | None) -> Path:
    standard = (each for each in bundle.manifest.artifacts if each.format == "onnx" and not each.options.get(KERNELS))
    if (record := next(standard, None)) is None:
        raise InputError(
            "The bundle has no ONNX artifact in ONNX Runtime's own operators, which are all that a profile knows. "
            "Give the source model."
        )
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
