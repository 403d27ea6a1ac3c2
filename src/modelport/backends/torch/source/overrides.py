"""What torch does differently while the source gives its reference answers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from modelport.backends.torch.repairs.nodes import is_tracing


@contextlib.contextmanager
def _replaced(name: str, function: Callable[..., Any]) -> Iterator[None]:
    own = getattr(torch, name)
    setattr(torch, name, function)
    try:
        yield
    finally:
        setattr(torch, name, own)


@contextlib.contextmanager
def without_autocast(device: str = "cpu") -> Iterator[list[str]]:
    """Notes each time that the model would have turned it on. Autocast for another device does nothing anyway."""
    asked: list[str] = []
    switch = torch.set_autocast_enabled

    def keep_off(*args: Any) -> None:
        if args == (device, True):
            asked.append(device)
        else:
            switch(*args)

    with _replaced("set_autocast_enabled", keep_off):
        yield asked


def checking_bags() -> contextlib.AbstractContextManager[None]:
    """Given no offsets, or ones out of order, as a probe may have them, torch reads past its arrays or crashes."""
    embedding_bag = torch.embedding_bag

    def checked(weight: torch.Tensor, words: torch.Tensor, offsets: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(offsets) is torch.Tensor and not is_tracing() and not torch.compiler.is_compiling():
            bounds = [*offsets.tolist(), len(words)]
            if len(bounds) < 2 or bounds != sorted(bounds):
                raise ValueError("embedding_bag needs offsets, in order and within its input")
        return embedding_bag(weight, words, offsets, *args, **kwargs)

    return _replaced("embedding_bag", checked)
