"""A PyTorch module, or a modelport.Model of them, as the source."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.ao.quantization import FakeQuantizeBase

from modelport.backends.torch.source.copies import light_copy
from modelport.backends.torch.source.devices import CPU, device_of, wanted_device
from modelport.backends.torch.source.entry import TorchEntry
from modelport.backends.torch.source.original import Original
from modelport.backends.torch.source.whole import TorchWhole
from modelport.build.core.model import Model
from modelport.build.sources.own_code import lacks_source
from modelport.build.sources.parts import add_constant, check_name, open_parts
from modelport.build.sources.source import Context, Source
from modelport.runtime.core.errors import InputError
from modelport.runtime.engines.torch.cuda import gpu_library


def open_module(model: Any, name: str, context: Context) -> Source:
    torch.set_num_threads(context.threads)
    source = Source(name, {})
    if isinstance(model, Model):
        _open_parts(model, source, context)
    elif not context.entries:
        module, method = _split(model)
        entry = source.entries[method] = TorchEntry(_for_inference(module, source, context), method)
        entry.original = Original(module, method, context.borrowed)
    else:
        module, method = _split(model)
        whole = TorchEntry(_for_inference(module, source, context), method)
        picked = {name: _pick(whole, name) for name in context.entries}
        for entry in (whole, *picked.values()):
            entry.original = Original(module.get_submodule(entry.path), entry.method, context.borrowed)
        source.entries |= picked
        source.whole = TorchWhole(whole, {name: (entry, entry.path) for name, entry in picked.items()}, required=False)
    for name, part in list(source.entries.items()):
        if isinstance(part, TorchEntry) and not part.spec.parameters:
            del source.entries[name]
            add_constant(source, name, getattr(part.fresh(), part.method))
    if not source.entries:
        raise InputError("No entry of the model takes an input. Name one that does.")
    for name in source.entries:
        check_name("entry", name)
    return source


def _split(part: Any) -> tuple[torch.nn.Module, str]:
    is_parallel = isinstance(part, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
    if is_parallel or hasattr(part, "_orig_mod"):  # The latter is torch.compile's wrapper.
        if part._forward_hooks or part._forward_pre_hooks:
            kind = type(part).__name__
            raise InputError(f"The {kind} around the model has hooks, which would be lost. Register them on the model.")
        return _split(part.module if is_parallel else part._orig_mod)
    return (part, "forward") if isinstance(part, torch.nn.Module) else (part.__self__, part.__name__)


def _open_parts(model: Model, source: Source, context: Context) -> None:
    """Entries that are methods of one module, or parts of the whole, stay so in the copy."""
    copies: dict[int, torch.nn.Module] = {}
    whole, paths = None, dict[int, str]()
    if model.whole is not None:
        root, method = _split(model.whole)
        whole = TorchEntry(_for_inference(root, source, context), method)
        whole.original = Original(root, method, context.borrowed)
        paths = {id(part): path for path, part in root.named_modules()}
        copies = {key: whole.module.get_submodule(path) for key, path in paths.items()}
    parts = {}

    def open_entry(name: str, part: Any) -> TorchEntry:
        module, method = _split(part)
        if id(module) not in copies:
            copies[id(module)] = _for_inference(module, source, context)
        entry = TorchEntry(copies[id(module)], method)
        entry.original = Original(module, method, context.borrowed)
        if whole and id(module) not in paths:
            raise InputError(f'The entry "{name}" is no part of the whole model. Take it from there, or drop whole.')
        if whole and (entry.module is not whole.module or method != whole.method):
            parts[name] = entry, paths[id(module)]
        return entry

    open_parts(model, source, context, open_entry)
    source.whole = TorchWhole(whole, parts, required=True) if whole else None


def _for_inference(module: torch.nn.Module, source: Source, context: Context) -> torch.nn.Module:
    """A copy in eval mode, in float32, on its own device or the one that was asked for.

    The caller's object stays as it was.
    """
    device = wanted_device(module, context.device)
    if device != CPU:
        gpu_library()
    is_there = device == device_of(module)
    # Some layers write into their own weights.
    copy = light_copy(module, share_weights=not context.borrowed, device=None if is_there else device)
    training = [
        f'The submodule "{name}"' if name else "The model"
        for name, part in copy.named_modules()
        if getattr(part, "training", False) and not type(part).__module__.startswith("torch.ao.nn.quantized")
    ]
    notes = []
    if training:
        notes.append(
            f"{training[0]} is in training mode, where "
            "dropout is random and batch norm follows the batch. A copy was exported in eval mode; call .eval() "
            "before you compare with it."
        )
        copy.eval()
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in copy.parameters()):
        notes.append("The model has 16-bit weights. A float32 copy is the reference, and takes float32 inputs.")
        copy.float()
    if observing := [part for part in copy.modules() if isinstance(part, FakeQuantizeBase) and part.observer_enabled]:
        notes.append(
            "The model's quantizers still adjust their ranges to each input. A copy was exported with the ranges "
            "fixed; apply torch.ao.quantization.disable_observer before you compare with it."
        )
        for part in observing:
            part.disable_observer()
    if unread := next((type(part).__name__ for part in copy.modules() if lacks_source(type(part))), None):
        notes.append(f"The code of {unread} cannot be read, so its branches were not checked. Define it in a file.")
    source.warnings += [note for note in notes if note not in source.warnings]
    return copy.cpu() if device == CPU else copy


def _pick(whole: TorchEntry, name: str) -> TorchEntry:
    """`name` is a dotted path to a submodule or method, or the last part of just one submodule's path."""
    root = whole.module
    paths = [path for path, _ in root.named_modules() if path.endswith(f".{name}")]
    try:
        functools.reduce(getattr, name.split("."), root)
        paths = [name]
    except AttributeError:
        depth = min((path.count(".") for path in paths), default=0)
        paths = [path for path in paths if path.count(".") == depth]
    if len(paths) == 1:
        *owners, last = paths[0].split(".")
        owner = functools.reduce(getattr, owners, root)
        found = getattr(owner, last)
        if isinstance(found, torch.nn.Module):
            return TorchEntry(found, whole=whole, path=paths[0])
        if callable(found) and isinstance(owner, torch.nn.Module):
            return whole if paths[0] == whole.method else TorchEntry(owner, last, whole, ".".join(owners))
    choices = paths if len(paths) > 1 else [path for path, _ in root.named_modules() if path and path.count(".") < 2]
    raise InputError(f"--entry {name} names no single submodule or method. Try one of: {', '.join(choices[:12])}.")
