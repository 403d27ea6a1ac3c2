"""Make a write through a view reach the tensor that it views. The TorchScript exporter drops it in silence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from modelport.backends.torch.repairs.nodes import INTERNALS, is_tracing, untraced

_VIEWS = frozenset(
    """__getitem__ chunk detach diagonal flatten movedim narrow permute reshape select split squeeze swapaxes t
    transpose unbind unsqueeze view view_as""".split()  # noqa: SIM905
)
_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "ipow", "ior", "iand")
)


class Views:
    def __init__(self) -> None:
        # Each live view, with the tensor that it began from and the way from there to it.
        self._paths = WeakIdKeyDictionary()
        self._births = WeakIdKeyDictionary()
        # For each traced branch that is open, its condition, and a function that picks a new value only on that side.
        self.guards: list[tuple[Tensor, Callable[[Tensor, Tensor], Tensor]]] = []

    def note(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if name not in _VIEWS or not args or not isinstance(parent := args[0], Tensor):
            return
        root, before = self._paths.get(parent, (parent, lambda tensor: tensor))
        rest = args[1:]
        for index, part in enumerate(result if isinstance(result, tuple) else (result,)):
            if part is not parent and INTERNALS._is_alias_of(part, parent):

                def path(tensor: Tensor, index: int = index) -> Tensor:
                    made = func(before(tensor), *rest, **kwargs)
                    view: Tensor = made[index] if isinstance(made, tuple) else made
                    return view

                self._paths[part] = root, path
                if root not in self._births:
                    self._births[root] = _moment(root) if self.guards and is_tracing() else 0

    def is_shared_write(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        writes = (
            name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        )
        if (
            not writes
            or not args
            or not isinstance(args[0], Tensor)
            or name in ("requires_grad_", "squeeze_", "unsqueeze_")
        ):
            return False
        return self.is_shared(args[0])

    def is_shared(self, tensor: Tensor) -> bool:
        return tensor in self._paths or any(root is tensor for root, _ in self._paths.values())

    def write(self, target: Tensor, change: Callable[[Tensor], Any]) -> None:
        """Change a copy, scatter it into the root, and tell the tracer the new value of every alias."""
        root, path = self._paths.get(target, (target, None))
        changed = target.clone()
        change(changed)
        whole = changed
        if path is not None:
            positions = path(torch.arange(root.numel()).reshape(root.shape))
            whole = root.reshape(-1).scatter(0, positions.reshape(-1).long(), changed.reshape(-1)).reshape(root.shape)
        for condition, guard in reversed(self.guards):
            if self._births.get(root, 0) < _moment(condition):  # What a branch has made, it may simply change.
                whole = guard(whole, root)
        aliases = [(view, way(whole)) for view, (origin, way) in list(self._paths.items()) if origin is root]
        with untraced():
            root.copy_(whole)
        for tensor, value in ((root, whole), *aliases):
            INTERNALS._set_value_trace(tensor, INTERNALS._get_value_trace(value))


def _moment(tensor: Tensor) -> int:
    """When the tracer recorded it. What the trace did not compute, such as a buffer, was there all along."""
    value = INTERNALS._get_value_trace(tensor)
    return 0 if value.node().kind() in ("prim::Constant", "prim::TracedAttr", "prim::Param") else int(value.unique())
