"""Run one of PaddleSlim's helpers for mobile export and latency prediction. Its parameters are the flags."""

import argparse
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelport.build.samples.text_files import read_text
from modelport.recipes import paddle_lite
from modelport.recipes.flags import Parser
from modelport.recipes.outputs import Output, list_outputs, tell
from modelport.recipes.paddle_saving import detector_inputs, save
from modelport.runtime.core.errors import InputError
from modelport.runtime.engines.paddle import lite_programs as lite


def main(arguments: Sequence[str]) -> None:
    parser = Parser("paddle-lite", __doc__)
    parser.add_argument(
        "function",
        nargs="?",
        type=lambda word: word.replace("-", "_"),
        choices=paddle_lite.__all__,
        help="by default, the one whose flags are given",
    )
    parser.add_argument("--model", metavar="FILE.py[:FUNCTION]", help="a model file; other flags go to its function")
    for name in ("input_shape", "features", "rows"):
        parser.add_argument(f"--{name}", nargs="+", metavar="N", help="numbers, with ; between rows")
    for name in ("save_dir", "model_file", "param_file", "data", "op_type", "op_dir"):
        parser.add_argument(f"--{name}")
    defaults = {"data_type": "fp32", "opt": lite.OPT, "optimize_out_type": "protobuf", "valid_targets": "arm"}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", default=default, help=f"default: {default}")
    for name in ("det_multi_input", "enable_fp16"):
        parser.add_argument(f"--{name}", nargs="?", const=True, type=_boolean, metavar="true|false")
    # A model file's flags may have values, which would be taken for the function.
    words = list(arguments) if arguments and not arguments[0].startswith("-") else [_implied(arguments), *arguments]
    flags, others = parser.parse_known_args([word for word in words if word])
    needs = {
        "opt_model": ("model_file", "param_file"),
        "nearest_interpolate": ("features", "data"),
        "load_predictor": ("op_type", "op_dir", "rows"),
    }.get(flags.function, ("model", "input_shape", "save_dir"))
    if missing := [f"--{name}" for name in needs if getattr(flags, name) is None]:
        parser.error(f"{flags.function or 'name a function; save_cls_model'} needs {', '.join(missing)}")
    if others and "model" not in needs:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    _run(flags, others)


def _run(flags: argparse.Namespace, others: Sequence[str]) -> None:
    if flags.function == "opt_model":
        settings = flags.optimize_out_type, flags.valid_targets, bool(flags.enable_fp16)
        path = Path(paddle_lite.opt_model(flags.opt, flags.model_file, flags.param_file, *settings))
        tell("warning: opt's file was not run. To verify an x86 build, use modelport export --to paddle-lite.")
        list_outputs([Output(path, path, "not-run")], flags)
    elif flags.function == "nearest_interpolate":
        print(json.dumps(paddle_lite.nearest_interpolate(next(iter(_rows(flags.features)), []), _rows([flags.data]))))
    elif flags.function == "load_predictor":
        predictor = paddle_lite.load_predictor(flags.op_type, flags.op_dir, flags.data_type)
        print(json.dumps(predictor.predict(_rows(flags.rows)).tolist()))
    else:
        inputs = ("x",) if flags.function == "save_cls_model" else detector_inputs(flags.det_multi_input)
        shape: Any = [int(size) if size.is_integer() else size for row in _rows(flags.input_shape) for size in row]
        list_outputs(
            save(flags.model, inputs, shape, flags.save_dir, flags.data_type, flags.samples, flags, others), flags
        )


def _implied(arguments: Sequence[str]) -> str:
    given = {word.partition("=")[0].replace("_", "-") for word in arguments}
    signs = {"--model-file": "opt_model", "--features": "nearest_interpolate", "--op-type": "load_predictor"}
    signs |= {"--det-multi-input": "save_det_model", "--model": "save_cls_model"}
    return next((function for flag, function in signs.items() if flag in given), "")


def _boolean(word: str) -> bool:
    if word.lower() not in ("0", "1", "true", "false"):
        raise argparse.ArgumentTypeError(f'"{word}" is neither true nor false')
    return word.lower() in ("1", "true")


def _rows(words: Sequence[str]) -> list[list[float]]:
    """Rows of numbers, from the words themselves or from the text file that they name."""
    text = " ".join(words)
    is_file = os.path.isfile(text)  # noqa: PTH113 - it takes text of any length
    lines = re.split(r"\n|\]\s*,", read_text(Path(text))) if is_file else re.split(r";|\]\s*,", text)
    try:
        rows = [[float(word) for word in re.split(r'[\s,;x\[\]()"]+', line) if word] for line in lines]
    except ValueError:
        raise InputError(f'"{text}" is neither numbers nor a file of them. Write them as in 1,3,224,224.') from None
    return [row for row in rows if row]
