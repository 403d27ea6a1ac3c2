"""The flags of convert-model: its own, and those that the user's model file and dataloader add."""

import argparse
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelport.build.sources.flags import convert_flag
from modelport.build.sources.model_file import ModelFile
from modelport.recipes.flags import Parser
from modelport.runtime.core.errors import InputError

_FROM_TENSORFLOW = ("tf-savedmodel", "tf-trt", "onnx", "trt")
PAIRS = {
    "pyt": ("ts-trace", "ts-script", "onnx", "trt"),
    "tf-keras": _FROM_TENSORFLOW,
    "tf-estimator": _FROM_TENSORFLOW,
    "tf-savedmodel": _FROM_TENSORFLOW,
}
TENSORRT = ("trt", "tf-trt")
_DESCRIPTION = (
    "Convert a PyTorch, Keras, Estimator or SavedModel model, and verify the result. "
    "The parameters of get_model and get_dataloader_fn are further flags."
)


def own_parser() -> Parser:
    """A flag that is not given is None, so that a function which shares it keeps its own default."""
    parser = Parser("convert-model", _DESCRIPTION)
    add = parser.add_argument
    add("--input-path", type=Path, required=True, help="a model file (.py), or a SavedModel folder")
    add("--input-type", choices=list(PAIRS), required=True)
    add("--output-path", type=Path, required=True, help="the file, or the SavedModel folder, to write")
    add("--output-type", choices=list(dict.fromkeys(sum(PAIRS.values(), ()))), required=True)
    add("--dataloader", type=Path, metavar="PATH", help="a Python file with get_dataloader_fn")
    add("--precision", choices=("fp32", "fp16", "tf32"), help="default: fp32")
    add("--onnx-opset", type=int, metavar="N", help="default: 18")
    add("--max-batch-size", type=int, metavar="N", help="the largest batch of a TensorRT engine")
    add("--max-workspace-size", type=int, metavar="BYTES", help="the scratch memory that TensorRT may use")
    add("--minimum-segment-size", type=int, metavar="N", help="accepted; TF-TRT's default of 3 is used")
    add("--maximum-cached-engines", type=int, metavar="N", help="accepted; one engine serves a whole range of shapes")
    for flag, text in (
        ("--is-dynamic-op", "accepted; TF-TRT's engines are always built ahead, for a range of shapes"),
        ("--onnx-optimized", "accepted; the exact clean-up of the graph always runs"),
        ("--large-model", "accepted; a model over 2 GB is recognised by its size"),
        ("--tf-allow-growth", "let TensorFlow take GPU memory as it needs it"),
    ):
        add(flag, type=boolean, nargs="?", const=True, metavar="0|1", help=text)
    add("--ignore-unknown-parameters", action="store_true", help="warn about unknown flags, and go on")
    add("-v", "--verbose", action="store_true", help="show the workers' output")
    return parser


def boolean(word: str) -> bool:
    if word.lower() not in ("0", "1", "true", "false"):
        raise argparse.ArgumentTypeError(f'"{word}" is not 0, 1, true or false')
    return word.lower() in ("1", "true")


class UserFlags:
    """`functions` are the user's, each with its file. `unknown` are the words that nothing took."""

    def __init__(self, arguments: Sequence[str], functions: Sequence[tuple[ModelFile, str]]) -> None:
        parser = own_parser()
        self.own = parser.parse_known_args(arguments)[0]
        self._added: dict[ModelFile, set[str]] = {}
        self._typed = set(vars(self.own))
        for file in dict.fromkeys(file for file, _ in functions if file.has("update_argparser")):
            group, before = parser.add_argument_group(file.path.name, conflict_handler="resolve"), list(parser._actions)
            file.call("update_argparser", {file.parameters("update_argparser")[0].name: group})
            self._added[file] = {action.dest for action in parser._actions if action not in before}
            self._typed |= self._added[file]
        listed = [each for file, name in functions if file not in self._added for each in _named(file, name)]
        for name in dict.fromkeys(each.name for each in listed if each.name not in self._typed):
            parser.add_argument(f"--{name.replace('_', '-')}", dest=name)
        parsed, self.unknown = parser.parse_known_args(arguments)
        self._values = vars(parsed)
        if self.unknown and not self.own.ignore_unknown_parameters:
            offered = ", ".join(f"--{name.replace('_', '-')}" for name in self._values if name not in vars(self.own))
            raise InputError(
                f"Unknown option {self.unknown[0]}. The model and the dataloader take {offered or 'no parameters'}. "
                "Add --ignore-unknown-parameters to go on regardless."
            )
        if self.own.output_type in TENSORRT:  # TensorRT lowers the precision itself.
            self._values["precision"] = "fp32"

    def values_for(self, file: ModelFile, function: str) -> dict[str, Any]:
        values = {name: self._values.get(name) for name in self._added.get(file, ())}
        for parameter in _named(file, function):
            value = self._values.get(parameter.name)
            if parameter.name in values or value is None:
                continue
            if parameter.name not in self._typed:
                value = convert_flag(parameter, [value])
            values[parameter.name] = str(value) if parameter.annotation is str else value
        return values


def _named(file: ModelFile, function: str) -> list[inspect.Parameter]:
    return [each for each in file.parameters(function) if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
