"""PaddleSlim's helpers for mobile export and latency prediction."""

import argparse
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.backends.paddle.lite.convert import run_opt
from modelport.build.system.staging import flush, staged_beside
from modelport.recipes.op_predictor import OpPredictor
from modelport.recipes.outputs import Output
from modelport.recipes.paddle_saving import Location, check_data_type, detector_inputs, save
from modelport.runtime.core.errors import InputError, StepError, VerificationError
from modelport.runtime.engines.paddle import lite_programs as lite
from modelport.runtime.engines.paddle.files import PaddleFiles
from modelport.runtime.rpc.worker import Worker

__all__ = ["load_predictor", "nearest_interpolate", "opt_model", "save_cls_model", "save_det_model"]

_OPT_SECONDS = 1800
_DEFAULTS = argparse.Namespace(python=None, threads=None)


def save_cls_model(
    model: Any, input_shape: Sequence[int], save_dir: Location, data_type: str, *, samples: Any = None
) -> tuple[str, str]:
    """Save a classifier, whose input is `x`, and return its .pdmodel and .pdiparams.

    `samples` are real inputs, or their path. Without them an int8 model is calibrated on noise, and is `unjudged`.
    """
    return _paths(save(model, ("x",), input_shape, save_dir, data_type, samples, _DEFAULTS))


def save_det_model(
    model: Any, input_shape: Sequence[int], save_dir: Location, data_type: str, det_multi_input: bool = False, *,
    samples: Any = None,
) -> tuple[str, str]:  # fmt: skip
    """The same for a detector. It takes a dict: `image`, and with `det_multi_input` `im_shape` and `scale_factor`."""
    return _paths(save(model, detector_inputs(det_multi_input), input_shape, save_dir, data_type, samples, _DEFAULTS))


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
    return OpPredictor(op_type, op_dir, check_data_type(data_type))


def _paths(outputs: Sequence[Output]) -> tuple[str, str]:
    return str(outputs[-2].path), str(outputs[-1].path)
