"""Save a Paddle classifier or detector under the names that PaddleSlim gives it."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.build.samples.gather import as_list
from modelport.recipes.outputs import MODEL_FILES, Output, check_writable, exported, place
from modelport.runtime.core.errors import InputError, VerificationError

Location = str | os.PathLike[str]


def check_data_type(data_type: str) -> str:
    if str(data_type).lower() not in ("fp32", "int8"):
        raise InputError(f'data_type "{data_type}" is unknown. Choose from fp32, int8.')
    return data_type.lower()


def detector_inputs(multi: bool) -> tuple[str, ...]:
    return ("image", "im_shape", "scale_factor") if multi else ("image",)


def save(
    model: Any, inputs: tuple[str, ...], shape: Sequence[int], folder: Location, data_type: str, samples: Any,
    flags: argparse.Namespace, model_flags: Sequence[str] = (),
) -> list[Output]:  # fmt: skip
    sizes = [-1 if size is None else size for size in shape]
    if len(sizes) < 2 or not all(isinstance(n, int | np.integer) and n > 0 for n in (abs(sizes[0]), *sizes[1:])):
        raise InputError(f"input_shape {list(shape)} is not a shape. Give one such as [1, 3, 224, 224].")
    is_classifier, stems = inputs == ("x",), {"fp32": "fp32model"}
    if check_data_type(data_type) == "int8":
        stems = stems | {"int8": "int8model/model"} if is_classifier else {"int8": "int8model/int8model"}
    kinds = (".pdmodel", ".pdiparams")
    files = {(precision, kind): Path(folder, stem + kind) for precision, stem in stems.items() for kind in kinds}
    check_writable(list(files.values()))
    given = samples if samples is None or isinstance(samples, str | os.PathLike) else _as_arrays(samples)
    dims = [int(n) for n in sizes]
    params = {"model": model, "model_flags": list(model_flags), "inputs": inputs, "shape": dims, "given": given}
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
    listed = as_list(samples)
    return [listed] if isinstance(listed, dict) else listed
