"""Find where a trace stores as a constant what the model reads out of its inputs' contents, in any package."""

from __future__ import annotations

import contextlib
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from modelport.backends.torch.repairs import derived
from modelport.backends.torch.repairs.nodes import is_tracing
from modelport.backends.torch.syntax import checking_lines

# torch's parser of arguments calls these too, on sizes that it then keeps in the graph. The tracer is silent there.
_IF_WARNED = frozenset({"__index__", "__int__", "__len__", "__iter__"})
_COPYING = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_NUMBERS = "_numbers_behind_it"
_TORCH = f"{Path(torch.__file__).parent}/"
_PLUMBING = ("torch._tensor", "torch.overrides", "torch._numpy", "numpy", "modelport.backends.")


class FrozenValues(TorchFunctionMode):
    """`places` are the lines that do it. The exporter counts the tracer's `warnings` here.

    `thresholds` are the numbers that went into a branch on a size, so that probes can be aimed at its other side.
    """

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[tuple[str, int], None] = {}
        self.thresholds: set[int] = set()
        self.warnings = 0

    @property
    def files(self) -> set[str]:
        """Those of the places, but for torch's own."""
        return {file for file, _ in self.places if not file.startswith(_TORCH)}

    def watching(self, call: Callable[[], Any], inputs: Sequence[torch.Tensor]) -> Any:
        for tensor in inputs:
            derived.mark_input(tensor)
        with self, _causal_only_if_said():
            return call()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, before = derived.name_of(func), self.warnings
        result = func(*args, **(kwargs or {}))
        derived.follow(name, args, kwargs, result)
        if is_tracing() and _freezes(name, args) and (name not in _IF_WARNED or self.warnings > before):
            frames = _model_frames(sys._getframe())
            if frames and not any(_only_checks(*each) for each in frames):
                self.places[frames[0][0].f_code.co_filename, frames[0][1]] = None
        elif is_tracing():
            self._follow_numbers(name, args, result)
        return result

    def _follow_numbers(self, name: str, args: Sequence[Any], result: Any) -> None:
        """While tracing, a size is an integer tensor with no axes, and so is what is worked out from it."""
        if name != "__bool__" and not _is_like_a_size(result):
            return
        numbers = {each for arg in args if _is_like_a_size(arg) for each in arg.__dict__.get(_NUMBERS, ())}
        if name != "__bool__":
            is_arithmetic = name.strip("_") not in ("size", "getitem")
            result.__dict__[_NUMBERS] = numbers | {abs(arg) for arg in args if is_arithmetic and type(arg) is int}
        elif numbers and (frames := _model_frames(sys._getframe())):
            is_torch = frames[0][0].f_code.co_filename.startswith(_TORCH)
            if not is_torch and not any(_only_checks(*each) for each in frames):
                self.thresholds |= numbers


def _is_like_a_size(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 0 and value.dtype in (torch.int64, torch.bool)


def _freezes(name: str, args: Sequence[Any]) -> bool:
    if name in _COPYING:
        return any(isinstance(each, list | tuple) and derived.is_derived(each) for each in args)
    if name in ("__len__", "__iter__"):
        return derived.reads_contents("__len__", args)
    return name in derived.TO_PYTHON and derived.reads_contents(name, args)


def _model_frames(innermost: FrameType) -> list[tuple[FrameType, int]]:
    """From the one that asked for the value, up to where the model was called."""
    frames = []
    for frame, line in traceback.walk_stack(innermost):
        module = frame.f_globals.get("__name__", "")
        if module == __name__ and frame.f_code.co_name == "watching":
            break
        if not module.startswith(_PLUMBING):
            frames.append((frame, line))
    return frames


def _only_checks(frame: FrameType, line: int) -> bool:
    is_torch = frame.f_globals.get("__name__") == "torch"
    if is_torch and frame.f_code.co_name.startswith(("_check", "_assert")):
        return True
    return line in checking_lines("".join(linecache.getlines(frame.f_code.co_filename)))


@contextlib.contextmanager
def _causal_only_if_said() -> Iterator[None]:
    """torch's transformer looks into its mask, and drops it if it is causal. Using the mask is right for any."""
    module: Any = torch.nn.modules.transformer
    detect = module._detect_is_causal_mask

    def unless_derived(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
        return is_causal is True if derived.is_derived(mask) else bool(detect(mask, is_causal, size))

    module._detect_is_causal_mask = unless_derived
    try:
        yield
    finally:
        module._detect_is_causal_mask = detect
