"""A Paddle inference model to Paddle-Lite, through its `opt`."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

from modelport.backends.paddle.read_program import read_message
from modelport.build.core.job import Built, Job
from modelport.runtime.core.errors import StepError, is_installed
from modelport.runtime.engines.paddle.files import PaddleFiles
from modelport.runtime.engines.paddle.lite_programs import find_opt, last_words

_SPARSE_THRESHOLD = 0.4
# Paddle 3 leaves out what it no longer reads. Paddle-Lite still does, and crashes without it.
_WITH_XSHAPE = ("flatten_contiguous_range", "flatten2", "reshape2", "transpose2", "squeeze2", "unsqueeze2")
_DEFAULTS = {
    "relu6": {"threshold": 6.0},
    "hard_swish": {"threshold": 6.0, "scale": 6.0, "offset": 3.0},
    "swish": {"beta": 1.0},
}
_FLOAT = 1  # In the program's AttrType.


def run(job: Job) -> Built:
    from modelport.backends.paddle.legacy import legacy_files

    assert job.parent is not None
    targets, out_type = job.options["valid_targets"], job.options["optimize_out_type"]
    job.target.mkdir()
    half = job.options["precision"] == "fp16"
    run_opt(find_opt(), legacy_files(job.parent, "Paddle-Lite"), job.target, out_type, targets, half)
    return Built(f"opt for {targets}, {out_type}")


def run_opt(opt: str, files: PaddleFiles, folder: Path, out_type: str, targets: str, half: bool) -> Path:
    """Write `model.nb`, or `model` and `params`, into `folder`, and return the first."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        program, params = files.program, files.params or Path(scratch) / "no.pdiparams"
        if is_installed("paddle"):
            program = Path(scratch) / "model.pdmodel"
            program.write_bytes(_completed(read_message(files.program)).SerializeToString())
        if files.params is None:
            params.touch()
        settings = {
            "model_file": program.absolute(),
            "param_file": params.absolute(),
            "optimize_out_type": out_type,
            "optimize_out": (folder if out_type == "protobuf" else folder / "model").absolute(),
            "valid_targets": targets,
            "enable_fp16": str(half).lower(),
            "sparse_model": "true",
            "sparse_threshold": _SPARSE_THRESHOLD,
        }
        done = subprocess.run(
            [opt, *(f"--{name}={value}" for name, value in settings.items())],
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=scratch,
        )  # fmt: skip
    written = folder / ("model" if out_type == "protobuf" else "model.nb")
    if done.returncode or not written.is_file() or not written.stat().st_size:
        raise StepError(f"Paddle-Lite's opt wrote no model. It {last_words(done.returncode, done.stdout)}")
    return written


def _completed(program: Any) -> Any:
    for block in program.blocks:
        variables = {variable.name: variable for variable in block.vars}
        for op in block.ops:
            outputs = {output.parameter: output for output in op.outputs}
            if "ReserveSpace" in outputs:  # It is for training, and Paddle-Lite has no place for it.
                op.outputs.remove(outputs["ReserveSpace"])
            shape = outputs.get("XShape")
            if op.type in _WITH_XSHAPE and not (shape and shape.arguments):
                result = outputs["Out"].arguments[0]
                added = block.vars.add()
                added.CopyFrom(variables.get(result) or next(v for v in program.blocks[0].vars if v.name == result))
                added.name, added.persistable = f"{result}.xshape", False
                (shape or op.outputs.add(parameter="XShape")).arguments.append(added.name)
            present = {attribute.name for attribute in op.attrs}
            for name, value in _DEFAULTS.get(op.type, {}).items():
                if name not in present:
                    op.attrs.add(name=name, type=_FLOAT, f=value)
    return program
