"""TorchScript and .pt2 files as sources."""

from __future__ import annotations

import logging
import zipfile
from pathlib import Path
from typing import NoReturn

import torch

from modelport.backends.torch.source.entry import TorchEntry
from modelport.backends.torch.source.module import open_module
from modelport.build.sources.source import Context, Source
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.nesting import flatten_inputs
from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.engines.torch.device import open_device
from modelport.runtime.engines.torch.program import moved
from modelport.runtime.engines.torch.pt2_file import load_program

_MOST_SEARCHED = 16 << 20


def _members(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, OSError):
        raise InputError(f"{path} is truncated or not a file that torch saved. Save or copy it again.") from None


def refuse_checkpoint(path: Path, context: Context) -> NoReturn:
    """Its pickle is searched as bytes, and never loaded."""
    steps = [
        "model = MyModel()  # with the sizes that it was trained with",
        f"weights = torch.load({str(path)!r}, weights_only=True)",
    ]
    if path.suffix.lower() == ".safetensors":
        steps[1] = f"weights = safetensors.torch.load_file({str(path)!r})"
    steps += ["model.load_state_dict(weights)"]
    if path.suffix.lower() != ".safetensors":
        pickles = [name for name in _members(path) if name.endswith("/data.pkl")]
        with zipfile.ZipFile(path) as archive:
            text = b"".join(archive.open(name).read(_MOST_SEARCHED) for name in pickles[:1])
        if b"pytorch-lightning_version" in text:
            steps = [f"model = MyModel.load_from_checkpoint({str(path)!r}, map_location='cpu')"]
        elif key := next((key for key in ("model_state_dict", "state_dict") if _pickled(key) in text), None):
            steps[2] = f"model.load_state_dict(weights[{key!r}])"
    imports = "import safetensors.torch" if "safetensors" in steps[min(1, len(steps) - 1)] else "import torch"
    body = [f"    {step}" for step in (*steps, "return model.eval()")]
    lines = [imports, "from my_project import MyModel", "", "def get_model():", *body]
    raise InputError(
        f"{path} is a checkpoint, not TorchScript: it has weights but no code. "
        "Write a model file like this one, and name that as the source:\n" + "\n".join(f"  {line}" for line in lines)
    )


def _pickled(text: str) -> bytes:
    return len(text).to_bytes(4, "little") + text.encode()


def open_script(path: Path, context: Context) -> Source:
    if not any(name.endswith("/constants.pkl") for name in _members(path)):
        refuse_checkpoint(path, context)
    try:
        module = torch.jit.load(path, map_location=context.device or "cpu")
    except Exception as error:
        raise InputError(f"torch cannot load {path}: {first_line(error)}. Save it again.") from error
    source = open_module(module, path.name, context)
    for entry in source.entries.values():
        assert isinstance(entry, TorchEntry)
        entry.origin = path
    return source


def open_program(path: Path, context: Context) -> Source:
    _members(path)
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    try:
        program = load_program(path)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"torch cannot load {path}: {first_line(error)}. Export it again.") from error
    if set(context.entries) - {"forward"}:
        raise InputError(f"{path.name} is one program, so it has no entries to pick. Drop --entry.")
    torch.set_num_threads(context.threads)
    if context.device == "cuda":
        program = moved(program, open_device(context.device).name)
    entry = TorchEntry(program.module())
    entry.origin = path
    nodes = {node.name: node for node in program.graph.nodes}
    values = [nodes[name].meta["val"] if name in nodes else name for name in program.graph_signature.user_inputs]
    args, kwargs = torch.utils._pytree.tree_unflatten(values, program.call_spec.in_spec)
    arguments = dict(zip(entry.parameters(), args, strict=False)) | kwargs
    entry.unnamed = len(args)
    entry.declared = _declare(program, flatten_inputs(arguments))
    entry.baked = {name: value for name, value in arguments.items() if isinstance(value, bool | int | float | str)}
    return Source(path.name, {"forward": entry})


def _declare(program: torch.export.ExportedProgram, inputs: dict[str, object]) -> Signature:
    axes: dict[str, Axis] = {}

    def axis(size: int | torch.SymInt) -> int | str:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        bounds = program.range_constraints.get(size.node.expr)
        # torch records 2 as the least size of any dynamic axis, yet runs 1.
        low = int(bounds.lower) if bounds is not None and bounds.lower > 2 else 1
        axes[str(size)] = Axis(low, int(bounds.upper) if bounds is not None and bounds.upper.is_Integer else None)
        return str(size)

    specs = [
        TensorSpec(name, str(value.dtype).removeprefix("torch."), tuple(map(axis, value.shape)))
        for name, value in inputs.items()
        if isinstance(value, torch.Tensor)
    ]
    return Signature(tuple(specs), (), axes)
