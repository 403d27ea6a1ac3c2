"""Run an exported program's products, convolutions, attention and recurrent layers in 16 bits.

All that lies between the layers stays in float32, and a compiler fuses the casts into it.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from modelport.backends.torch.export.flat import HALF_TYPES, example_tensors
from modelport.backends.torch.export.pt2 import save_program
from modelport.build.core.job import Built, Job
from modelport.runtime.bundle.build_record import LayerRecord
from modelport.runtime.engines.torch.pt2_file import load_program

_ATEN: Any = torch.ops.aten
_ATTENTION = "scaled_dot_product_attention"
_LAYERS = (
    "linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "embedding", _ATTENTION, "convolution",
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell",
)  # fmt: skip
_RESHAPES = ("reshape", "view", "transpose", "permute", "t", "unsqueeze", "squeeze", "flatten", "contiguous")
_FP16 = torch.finfo(torch.float16)
_HEADROOM = 4.0  # For inputs that are louder than any sample.
_MOST_CASES = 12


def run(job: Job) -> Built:
    """`options["precision"]` is "fp16" or "bf16", which has the range of float32."""
    assert job.parent is not None
    program, precision = load_program(job.parent), job.options["precision"]
    layers = [node for node in program.graph.nodes if _is_layer(node)]
    kept = _beyond_fp16(program, layers, job) if precision == "fp16" else set()
    records = tuple(LayerRecord(_title(node), "fp32" if node in kept else precision) for node in layers)
    _Lowering(program, HALF_TYPES[precision]).lower([node for node in layers if node not in kept])
    save_program(program, job.target)
    note = f"{precision} in {len(layers) - len(kept)} of {len(layers)} layers"
    return Built(note + ", since the others leave its range" * bool(kept), layers=records)


def _name_of(node: Node) -> str:
    return str(node.target.overloadpacket.__name__) if isinstance(node.target, torch._ops.OpOverload) else ""


def _title(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return f"{paths[-1].removeprefix('model.')} ({node.name})" if paths and paths[-1] else node.name


def _is_fp32(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32


def _is_layer(node: Node) -> bool:
    return _name_of(node) in _LAYERS and all(map(_is_fp32, tree_leaves(node.meta["val"])))


def _mask_of(node: Node) -> Any:
    return (node.args[3] if node.args[3:] else node.kwargs.get("attn_mask")) if _name_of(node) == _ATTENTION else None


def _operands(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if _is_fp32(each.meta.get("val"))]


def _beyond_fp16(program: torch.export.ExportedProgram, layers: list[Node], job: Job) -> set[Node]:
    """The layers with an operand or a result that overflows on some sample, or that vanishes on all of them."""
    watched = {node: [node, *(each for each in _operands(node) if each is not _mask_of(node))] for node in layers}
    watcher = _Peaks(program.graph_module, {each for nodes in watched.values() for each in nodes})
    weights = [table[key] for _, table, key in _homes(program)]
    for case in (*job.examples[:1], *job.calibration[:_MOST_CASES], *job.louder[:_MOST_CASES]):
        with torch.no_grad():
            watcher.run(*weights, *example_tensors(case, job.signature), enable_io_processing=False)

    def fits(peak: float) -> bool:
        return peak == 0 or _FP16.smallest_normal <= peak <= _FP16.max / _HEADROOM

    return {node for node, nodes in watched.items() if not all(fits(watcher.peaks[each]) for each in nodes)}


class _Peaks(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, nodes: set[Node]) -> None:
        super().__init__(module)
        self.peaks = dict.fromkeys(nodes, 0.0)

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        for tensor in tree_leaves(result) if n in self.peaks else ():
            if tensor.numel():
                self.peaks[n] = max(self.peaks[n], float(tensor.abs().nan_to_num(0, 0).max()))
        return result


def _homes(program: torch.export.ExportedProgram) -> Iterator[tuple[Node, dict[str, Any], str]]:
    """Each weight's node, in order, with the table that holds it and its key there."""
    nodes = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        if spec.target is not None:
            yield node, program.state_dict if spec.target in program.state_dict else program.constants, spec.target


class _Lowering:
    """A layer's node becomes the cast of its result, so that the program's signature still names the right nodes."""

    def __init__(self, program: torch.export.ExportedProgram, dtype: torch.dtype) -> None:
        self._program, self._graph, self._dtype = program, program.graph, dtype
        self._halves: dict[Node, Node] = {}  # By the cast to float32.
        self._casts: list[Node] = []  # To 16 bits.

    def lower(self, layers: list[Node]) -> None:
        for node in layers:
            self._lower(node)
        for node, table, key in _homes(self._program):
            if node.users and all(user in self._casts for user in node.users):
                self._store(node, table, key)
        self._drop_unused_twins()
        self._program.graph_module.recompile()

    def _lower(self, node: Node) -> None:
        with self._graph.inserting_before(node):
            operands = {each: self._half_of(each, each is _mask_of(node)) for each in _operands(node)}
            half = self._copy(node, lambda each: operands.get(each, each))
        if isinstance(node.meta["val"], torch.Tensor):
            self._become_cast(node, half)
            return
        for part in list(node.users):
            assert part.target is operator.getitem
            with self._graph.inserting_before(part):
                self._become_cast(part, self._copy(part, lambda _: half))
        self._graph.erase_node(node)

    def _half_of(self, value: Node, is_mask: bool = False) -> Node:
        if is_mask:  # The lowest float32 would become an infinity, and a row of those gives NaNs.
            value = self._add(_ATEN.clamp.default, (value, torch.finfo(self._dtype).min), {}, value.meta)
        elif self._is_between_layers(value):
            return self._halves.get(value) or self._copy(
                value, lambda each: self._half_of(each) if each is value.args[0] else each
            )
        cast = self._add(_ATEN._to_copy.default, (value,), {"dtype": self._dtype}, self._as_half(value.meta))
        self._casts.append(cast)
        return cast

    def _is_between_layers(self, value: Any) -> bool:
        """Whether it is a layer's result, at most reshaped, that nothing else reads and so nothing writes into."""
        if sum(_name_of(user) != "sym_size" for user in value.users) > 1:
            return False
        return value in self._halves or (_name_of(value) in _RESHAPES and self._is_between_layers(value.args[0]))

    def _become_cast(self, node: Node, half: Node) -> None:
        node.target, node.args, node.kwargs = _ATEN._to_copy.default, (half,), {"dtype": torch.float32}
        self._halves[node] = half

    def _copy(self, node: Node, replace: Callable[[Node], Node]) -> Node:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), replace)
        return self._add(node.target, args, kwargs, self._as_half(node.meta))

    def _add(self, target: Any, args: Any, kwargs: Any, meta: dict[str, Any]) -> Node:
        node: Node = self._graph.call_function(target, args, kwargs)
        node.meta = {key: meta[key] for key in ("val", "nn_module_stack") if key in meta}
        return node

    def _as_half(self, meta: dict[str, Any]) -> dict[str, Any]:
        return meta | {"val": tree_map_only(torch.Tensor, lambda each: each.to(self._dtype), meta["val"])}

    def _store(self, node: Node, table: dict[str, Any], key: str) -> None:
        weight = table[key].detach().to(self._dtype)
        table[key] = torch.nn.Parameter(weight, False) if isinstance(table[key], torch.nn.Parameter) else weight
        node.meta = self._as_half(node.meta)
        for cast in list(node.users):
            cast.replace_all_uses_with(node)
            self._graph.erase_node(cast)

    def _drop_unused_twins(self) -> None:
        """The float32 results and reshapes that only a layer read."""
        for node in reversed(self._graph.nodes):
            if not node.users and (node in self._halves or _name_of(node) in _RESHAPES):
                self._graph.erase_node(node)
