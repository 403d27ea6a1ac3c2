"""What a Paddle program's file says of itself. A damaged one is refused here, since Paddle would abort on it."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Signature, declare
from modelport.runtime.engines.paddle.files import DTYPES, PaddleFiles, require_paddle

_PLUMBING = ("feed", "fetch", "data", "p", "full", "full_int_array", "combine")


@dataclass(frozen=True)
class Program:
    """`signature` has the inputs only."""

    signature: Signature
    outputs: int
    operators: Counter[str]


def read_message(path: Path) -> Any:
    """A .pdmodel file's protobuf message."""
    require_paddle(f"Reading {path.name}")
    from google.protobuf.message import DecodeError
    from paddle.base.proto import framework_pb2

    try:
        message = framework_pb2.ProgramDesc.FromString(path.read_bytes())
    except DecodeError:
        raise _damaged(path) from None
    if not message.blocks or not message.blocks[0].ops:
        raise _damaged(path)
    return message


def read_program(files: PaddleFiles) -> Program:
    try:
        names, inputs, has_weights = (_read_legacy if files.is_legacy else _read_json)(files.program)
        sized = {name: (dtype, [n if n >= 0 else None for n in shape]) for name, (dtype, shape) in inputs.items()}
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError):
        raise _damaged(files.program) from None
    if not inputs or "fetch" not in names:
        raise InputError(f"{files.program} has no inputs or no outputs. Save it for inference, with paddle.jit.save.")
    if has_weights and files.params is None:
        raise InputError(f"{files.program.with_suffix('.pdiparams')} is missing. Put the weights beside the program.")
    return Program(declare(sized), names.count("fetch"), Counter(name for name in names if name not in _PLUMBING))


def _read_legacy(path: Path) -> tuple[list[str], dict[str, tuple[str, list[int]]], bool]:
    blocks = read_message(path).blocks
    variables, dtypes = {each.name: each for each in blocks[0].vars}, {code: name for name, code in DTYPES.items()}
    feed_ops = [op for op in blocks[0].ops if op.type == "feed"]
    feeds = {next(each.i for each in op.attrs if each.name == "col"): op.outputs[0].arguments[0] for op in feed_ops}
    tensors = {name: variables[name].type.dense_tensor.tensor for _, name in sorted(feeds.items())}
    inputs = {name: (dtypes[tensor.data_type], list(tensor.dims)) for name, tensor in tensors.items()}
    has_weights = any(each.persistable and name not in ("feed", "fetch") for name, each in variables.items())
    return [op.type for block in blocks for op in block.ops], inputs, has_weights


def _read_json(path: Path) -> tuple[list[str], dict[str, tuple[str, list[int]]], bool]:
    operators = json.loads(path.read_bytes())["program"]["regions"][0]["blocks"][0]["ops"]
    names, inputs = [re.sub(r"^\d+\.|_$", "", op["#"]) for op in operators], {}
    for name, op in zip(names, operators, strict=True):
        if name in ("data", "feed"):
            kind, shape, *_ = op["O"][0]["TT"]["D"]
            short = kind["#"].partition("t_")[2]
            dtype = re.sub(r"^(f|ui|i)(?=\d)", lambda m: {"f": "float", "ui": "uint", "i": "int"}[m[1]], short)
            inputs[{each["N"]: each["AT"] for each in op["A"]}["name"]["D"]] = (dtype, shape)
    return names, inputs, "p" in names


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is truncated or not a Paddle program. Save or copy it again.")
