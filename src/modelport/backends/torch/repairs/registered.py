"""Operators that were registered with torch.library. An exporter does not know them, but can follow their Python."""

from typing import Any

import torch

_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_OWN_NAMESPACES = ("aten", "prim", "prims", "quantized", "_quantized", "quantized_decomposed")


def has_python_body(func: Any) -> bool:
    packet = getattr(func, "overloadpacket", func)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    namespace, _, name = packet._qualified_op_name.partition("::")
    start = f"{namespace}/{name}"
    return namespace not in _OWN_NAMESPACES and any(
        each.startswith((f"{start}/", f"{start}.")) for each in torch.library._impls
    )


def call_body(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Go straight to its kernel, so that the tracer records what that calls, and not the operator."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        resolve: Any = torch._C._jit_resolve_packet  # type: ignore[attr-defined, unused-ignore]
        func = getattr(func, resolve(func._qualified_op_name, *args, **kwargs))
    return func.redispatch(_ON_CPU, *args, **kwargs)
