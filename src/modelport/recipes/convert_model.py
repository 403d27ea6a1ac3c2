"""`convert-model`: one model, from a training framework to a serving format."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from modelport.backends.tensorflow.kinds import is_saved_model
from modelport.recipes.convert_flags import PAIRS, TENSORRT, own_parser
from modelport.recipes.convert_notes import describe_tensors, read_notes
from modelport.recipes.folders import staged_saved_model
from modelport.recipes.outputs import MODEL_FILES, Output, check_writable, deliver, exported, tell
from modelport.runtime.core.errors import InputError

_FOLDERS = ("tf-savedmodel", "tf-trt")
_SCRIPTS = ("ts-trace", "ts-script")
_SEGMENT_SIZE = 3  # TensorFlow's own default.
_SINGLE_FILE_BYTES = 2**31 - (16 << 20)  # A protobuf's limit, less room for the graph.


def main(arguments: Sequence[str]) -> None:
    flags = own_parser().parse_known_args(arguments)[0]
    _check(flags)
    options = _options(flags)
    if flags.onnx_optimized is False and flags.output_type == "onnx":
        tell("warning: --onnx-optimized 0 changes nothing: the clean-up of the graph is exact, and is verified.")
    source = MODEL_FILES / ("converted_with_samples.py" if flags.dataloader or flags.samples else "converted.py")
    with _notes() as notes:
        params = {"arguments": tuple(arguments), "notes": notes}
        with exported(source, None, flags, params=params, verbose=flags.verbose, **options) as bundle:
            assert bundle.report.chosen is not None
            output = bundle.output(flags.output_path, bundle.report.chosen)
            outputs = _as_onnx_files(output) if flags.output_type == "onnx" else [output]
            if flags.output_type in _SCRIPTS:
                described = bundle.folder / "tensors.yaml"
                described.write_text(describe_tensors(read_notes(notes), bundle.report.entries[0].signature))
                outputs.append(Output(flags.output_path.with_suffix(".yaml"), described))
            deliver(outputs, flags)


def _check(flags: argparse.Namespace) -> None:
    kind, source, target = flags.input_type, flags.input_path, flags.output_path
    if flags.output_type not in PAIRS[kind]:
        origins = [name for name, outputs in PAIRS.items() if flags.output_type in outputs]
        raise InputError(
            f"{kind} cannot be converted to {flags.output_type}, which is another framework's format. "
            f"{kind} converts to {', '.join(PAIRS[kind])}; {flags.output_type} is made from {', '.join(origins)}."
        )
    for path in filter(None, (source, flags.dataloader, flags.samples)):
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        if path.resolve().is_relative_to(target.resolve()):
            raise InputError(f"The output {target} would replace {path}. Choose another --output-path.")
    if kind == "tf-savedmodel" and not is_saved_model(source):
        raise InputError(f"{source} is not a SavedModel. Name the folder that holds saved_model.pb.")
    if kind != "tf-savedmodel" and not (source.is_file() and source.suffix == ".py"):
        raise InputError(f"{source} is not a Python file. --input-type {kind} takes one that defines get_model().")
    if kind == "pyt" and not (flags.dataloader or flags.samples):
        raise InputError("A PyTorch model does not state its inputs. Add --dataloader FILE, or --samples PATH.")
    if flags.output_type in _FOLDERS:
        check_writable([target], staged_saved_model)
    else:
        check_writable([target, *[target.with_suffix(".yaml")] * (flags.output_type in _SCRIPTS)])


def _options(flags: argparse.Namespace) -> dict[str, Any]:
    to, precision = flags.output_type, flags.precision or "fp32"
    options: dict[str, Any] = {"to": to, "precision": precision, "keep_parameters": to in _SCRIPTS}
    if flags.onnx_opset is not None and to in ("onnx", "trt"):
        options["opset"] = flags.onnx_opset
    if to == "tf-trt" and flags.minimum_segment_size not in (None, _SEGMENT_SIZE):
        tell(f"warning: --minimum-segment-size is not applied: an engine takes {_SEGMENT_SIZE} operators or more.")
    if to in TENSORRT:
        return options | {"max_batch_size": flags.max_batch_size, "workspace": flags.max_workspace_size}
    if to == "tf-savedmodel" and precision == "fp16":
        tell(
            "warning: a SavedModel keeps the dtypes that its model was built with; --precision only goes to the model."
        )
    if to == "tf-savedmodel" or precision == "tf32":  # tf32 is how a GPU computes with fp32 weights.
        options["precision"] = "fp32"
    if to == "ts-script" and precision == "fp16":  # The model is scripted first; only the casts around it are traced.
        options["to"] = "ts-trace"
    return options


@contextlib.contextmanager
def _notes() -> Iterator[Path]:
    """A file in which the worker leaves its `Notes`."""
    with tempfile.NamedTemporaryFile("r", prefix="modelport-") as file:
        try:
            yield Path(file.name)
        finally:
            if unknown := read_notes(Path(file.name)).unknown:
                tell(f"warning: Ignoring unknown parameters: {' '.join(unknown)}")


def _as_onnx_files(output: Output) -> list[Output]:
    """One file, unless it would pass 2 GB. The weights then go beside it, under the output's name plus .data."""
    weights = output.source.with_name(f"{output.source.name}.data")
    if not weights.exists():
        return [output]
    import onnx

    model = onnx.load(output.source, "protobuf", load_external_data=weights.stat().st_size < _SINGLE_FILE_BYTES)
    beside = output.path.with_name(f"{output.path.name}.data")
    places = [place for tensor in onnx.external_data_helper._get_all_tensors(model) for place in tensor.external_data]
    for place in places:
        if place.key == "location":
            place.value = beside.name
    output.source.write_bytes(model.SerializeToString())
    return [output, Output(beside, weights)] if places else [output]
