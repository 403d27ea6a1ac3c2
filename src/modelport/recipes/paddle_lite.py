"""PaddleSlim's helpers for mobile export and latency prediction, as functions and as a command."""

from __future__ import annotations

import argparse
import json
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.bundle.staging import flush, staged_beside
from modelport.core import lite
from modelport.core.errors import InputError, StepError, VerificationError
from modelport.core.paddle_files import PaddleFiles
from modelport.execute.worker import Worker
from modelport.recipes.flags import Parser
from modelport.recipes.op_predictor import OpPredictor
from modelport.recipes.outputs import MODEL_FILES, Output, check_writable, exported, list_outputs, place, tell
from modelport.routes.paddle_lite import run_opt

__all__ = ["load_predictor", "nearest_interpolate", "opt_model", "save_cls_model", "save_det_model"]

Location = str | os.PathLike[str]

_OPT_SECONDS = 1800
_DEFAULTS = argparse.Namespace(python=None, threads=None)


def save_cls_model(
    model: Any, input_shape: Sequence[int], save_dir: Location, data_type: str, *, samples: Any = None
) -> tuple[str, str]:
    """Save a classifier, whose input is `x`, and return its .pdmodel and .pdiparams.

    `samples` are real inputs, or their path. Without them an int8 model is calibrated on noise, and is `unjudged`.
    """
    return _paths(_save(model, ("x",), input_shape, save_dir, data_type, samples, _DEFAULTS))


def save_det_model(
    model: Any, input_shape: Sequence[int], save_dir: Location, data_type: str, det_multi_input: bool = False, *,
    samples: Any = None,
) -> tuple[str, str]:  # fmt: skip
    """The same for a detector. It takes a dict: `image`, and with `det_multi_input` `im_shape` and `scale_factor`."""
    return _paths(_save(model, _detector_inputs(det_multi_input), input_shape, save_dir, data_type, samples, _DEFAULTS))


def opt_model(
    opt: str = lite.OPT, model_file: Location = "", param_file: Location = "", optimize_out_type: str = "protobuf",
    valid_targets: str = "arm", enable_fp16: bool = False,
) -> str:  # fmt: skip
    """Run Paddle-Lite's opt, and return the path of `model` or `model.nb` in a new folder. The result is not run."""
    out_type, targets = lite.check_out_type(optimize_out_type), lite.check_targets(valid_targets)
    files = PaddleFiles(Path(model_file), Path(param_file))
    for name, path in (("model_file", files.program), ("param_file", Path(param_file))):
        if not path.is_file():
            raise InputError(f'{name} is "{path if path.name else ""}", which is not a file. Check the path.')
    if not files.is_legacy:
        raise InputError(f"opt reads only a .pdmodel. For {model_file}, use modelport export --to paddle-lite.")
    program, folder = lite.find_opt(os.fspath(opt)), Path("opt_models_tmp", f"{os.getpid()}_{time.time()}")
    with staged_beside(folder, folder.absolute()) as work, Worker("opt") as worker:
        (staged := work / "model").mkdir()
        try:
            written = worker.limited(_OPT_SECONDS).call(
                run_opt, program, files, staged, out_type, targets, bool(enable_fp16)
            )
        except StepError as error:
            raise VerificationError(str(error)) from None
        flush(*staged.iterdir())
        staged.rename(folder)
    return f"./{folder / written.name}"


def nearest_interpolate(features: Sequence[float], data: Any) -> float | None:
    """The last column of the row of `data` that is nearest to `features`; None if there are no rows."""
    if len(data) == 0:
        return None
    try:
        rows, point = np.asarray(data, np.float64), np.asarray(features, np.float64)
    except (TypeError, ValueError):
        raise InputError("features and data must hold numbers, in rows of one length.") from None
    if rows.ndim != 2 or point.shape != (rows.shape[1] - 1,):
        raise InputError(
            f"Each row of data needs {point.size} features and then a latency, but data is {list(rows.shape)}."
        )
    return float(rows[np.square(rows[:, :-1] - point).sum(1).argmin(), -1])


def load_predictor(op_type: str, op_dir: Location, data_type: str = "fp32") -> OpPredictor:
    """`op_dir` is a device profile's path or URL, or a folder with one in it."""
    return OpPredictor(op_type, op_dir, _checked(data_type))


def _checked(data_type: str) -> str:
    if str(data_type).lower() not in ("fp32", "int8"):
        raise InputError(f'data_type "{data_type}" is unknown. Choose from fp32, int8.')
    return data_type.lower()


def _detector_inputs(multi: bool) -> tuple[str, ...]:
    return ("image", "im_shape", "scale_factor") if multi else ("image",)


def _paths(outputs: Sequence[Output]) -> tuple[str, str]:
    return str(outputs[-2].path), str(outputs[-1].path)


def _save(
    model: Any, inputs: tuple[str, ...], shape: Sequence[int], folder: Location, data_type: str, samples: Any,
    flags: argparse.Namespace, model_flags: Sequence[str] = (),
) -> list[Output]:  # fmt: skip
    sizes = [-1 if size is None else size for size in shape]
    if len(sizes) < 2 or not all(isinstance(n, int | np.integer) and n > 0 for n in (abs(sizes[0]), *sizes[1:])):
        raise InputError(f"input_shape {list(shape)} is not a shape. Give one such as [1, 3, 224, 224].")
    is_classifier, stems = inputs == ("x",), {"fp32": "fp32model"}
    if _checked(data_type) == "int8":
        stems = stems | {"int8": "int8model/model"} if is_classifier else {"int8": "int8model/int8model"}
    files = {
        (precision, kind): Path(folder, stem + kind)
        for precision, stem in stems.items()
        for kind in (".pdmodel", ".pdiparams")
    }
    check_writable(list(files.values()))
    given = samples if samples is None or isinstance(samples, str | os.PathLike) else _as_arrays(samples)
    params = {
        "model": model,
        "model_flags": list(model_flags),
        "inputs": inputs,
        "shape": [int(n) for n in sizes],
        "given": given,
    }
    options = {"to": "paddle", "precision": list(stems), "params": params, "static": "all" if sizes[0] > 0 else ()}
    with exported(MODEL_FILES / "paddle_model.py", None, flags, synthetic=samples is None, **options) as done:
        outputs = []
        for (precision, kind), path in files.items():
            folder_output = done.output(path, f"paddle-{precision}")
            if not (source := folder_output.source / f"model{kind}").exists():
                raise VerificationError(f"Paddle cannot write this model's {kind}. Use modelport export --to paddle.")
            outputs.append(Output(path, source, folder_output.status))
        place(outputs)
    return outputs


def _as_arrays(samples: Any) -> list[Any]:
    from modelport.samples.gather import as_list

    listed = as_list(samples)
    return [listed] if isinstance(listed, dict) else listed


def main(arguments: Sequence[str]) -> None:
    parser = Parser("paddle-lite", __doc__)
    parser.add_argument(
        "function",
        nargs="?",
        type=lambda word: word.replace("-", "_"),
        choices=__all__,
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
        path = Path(opt_model(flags.opt, flags.model_file, flags.param_file, *settings))
        tell("warning: opt's file was not run. To verify an x86 build, use modelport export --to paddle-lite.")
        list_outputs([Output(path, path, "not-run")], flags)
    elif flags.function == "nearest_interpolate":
        print(json.dumps(nearest_interpolate(next(iter(_rows(flags.features)), []), _rows([flags.data]))))
    elif flags.function == "load_predictor":
        print(
            json.dumps(load_predictor(flags.op_type, flags.op_dir, flags.data_type).predict(_rows(flags.rows)).tolist())
        )
    else:
        inputs = ("x",) if flags.function == "save_cls_model" else _detector_inputs(flags.det_multi_input)
        shape: Any = [int(size) if size.is_integer() else size for row in _rows(flags.input_shape) for size in row]
        list_outputs(
            _save(flags.model, inputs, shape, flags.save_dir, flags.data_type, flags.samples, flags, others), flags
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
    from modelport.samples.encoding import read_text

    text = " ".join(words)
    is_file = os.path.isfile(text)  # noqa: PTH113 - it takes text of any length
    lines = re.split(r"\n|\]\s*,", read_text(Path(text))) if is_file else re.split(r";|\]\s*,", text)
    try:
        rows = [[float(word) for word in re.split(r'[\s,;x\[\]()"]+', line) if word] for line in lines]
    except ValueError:
        raise InputError(f'"{text}" is neither numbers nor a file of them. Write them as in 1,3,224,224.') from None
    return [row for row in rows if row]
