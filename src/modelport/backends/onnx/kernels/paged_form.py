"""The paged form of a language model: its cached form, with all KV caches in the pages of one pool.

Its two operators write into their input, which no ONNX function can. So it runs only with the kernels' library, and
the cached form stays beside it.
"""

from pathlib import Path

import onnx_ir as ir

from modelport.backends.onnx.graph.files import load_model, save_beside
from modelport.backends.onnx.graph.nodes import Writer, attribute_values, clean, dims, discard, is_op, operand, replace
from modelport.runtime.engines.kv_cache_names import (
    KEPT,
    LENGTHS,
    PAGE_POSITIONS,
    PAGE_TABLE,
    POOL,
    cached_path,
    paged_path,
)
from modelport.runtime.engines.onnx.kernels import DOMAIN

_WRITE, _ATTENTION = "CacheWrite", "CacheAttention"


def save_paged_form(entry: Path) -> None:
    """Nothing is written for a decoder, or if some attention reads a copy of its KV cache.

    Nor if a product is left to the runtime, whose sums for a row depend on how many rows there are.
    """
    model = load_model(cached_path(entry))
    graph = model.graph
    writes = [node for node in graph if _is(node, _WRITE)]
    if not any(value.name == KEPT for value in graph.inputs) or any(map(_is_product, graph.all_nodes())):
        return
    if len({node.op_type for node in writes}) != 1 or not all(map(_is_only_attended, writes)):
        return
    pool = ir.val(POOL, operand(writes[0], 4).dtype)
    table = ir.val(PAGE_TABLE, ir.DataType.INT64, ["batch", "table"])
    lengths = ir.val(LENGTHS, ir.DataType.INT64, ["batch"])
    graph.inputs.extend([pool, table, lengths])
    while len(graph.outputs) > 1:
        graph.outputs.pop()
    place = 0
    for node in writes:
        place += _to_pages(node, place, pool, table, lengths)
    pool.shape = ir.Shape(["pages", place])
    clean(model)
    save_beside(model, paged_path(entry))


def _is(node: ir.Node, operator: str) -> bool:
    return node.domain == DOMAIN and node.op_type.startswith(operator)


def _is_product(node: ir.Node) -> bool:
    """An outer product, such as that of positions and rotary frequencies, has no sums."""
    if is_op(node, "MatMul"):
        return (dims(node.inputs[0]) or [])[-1:] != [1]
    return is_op(node, "Gemm", "Einsum", "Conv")


def _is_only_attended(write: ir.Node) -> bool:
    readers = [reader for written in write.outputs for reader in written.consumers()]
    is_own = all(_is(each, _ATTENTION) and tuple(each.inputs[3:5]) == tuple(write.outputs) for each in readers)
    return is_own and all(len(operand(write, index).uses()) == 1 for index in (4, 5))


def _to_pages(node: ir.Node, place: int, pool: ir.Value, table: ir.Value, lengths: ir.Value) -> int:
    """Replace one layer's write and its readers. Returns the items that the layer takes of each page."""
    caches = operand(node, 4), operand(node, 5)
    (_, heads, _, size), (*_, value_size) = (dims(cache) or [] for cache in caches)
    assert isinstance(heads, int) and isinstance(size, int) and isinstance(value_size, int)
    layout = {"place": place, "key_heads": heads, "size": size, "value_size": value_size}

    def paged(old: ir.Node, *inputs: ir.Value | None) -> ir.Value:
        operator = f"{DOMAIN}.Paged{old.op_type.removeprefix('Cache')}"
        return Writer(old)(operator, *inputs, **attribute_values(old), **layout)

    written = paged(node, *node.inputs[:4], pool, table, lengths)
    for reader in node.outputs[0].consumers():
        replace(reader.outputs[0], paged(reader, *reader.inputs[:3], pool, table, written, reader.inputs[6]))
        discard(reader)
    discard(node)
    for cache in caches:
        assert isinstance(cache.graph, ir.Graph)
        cache.graph.inputs.remove(cache)
    return heads * PAGE_POSITIONS * (size + value_size)
