"""The kernels for an entry that generates: weights in groups, as few bits as the gate allows, and a cache in fp16."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx_ir as ir

from modelport.backends.onnx.cache.entries import as_entry
from modelport.backends.onnx.cache.names import cached_path
from modelport.backends.onnx.graph.nodes import FLOAT, Writer, discard, is_op, keep_first_output, operand, replace
from modelport.backends.onnx.kernels import mixed
from modelport.backends.onnx.kernels.fused import FusedLayer, new_layer, pending_layers
from modelport.backends.onnx.kernels.library import DOMAIN
from modelport.backends.onnx.kernels.lookup import install_with_lookups, table_of, tied_lookups, write_lookup
from modelport.backends.onnx.kernels.lower import describe_fusions, lower, save_lowered
from modelport.backends.onnx.kernels.operators import Arithmetic
from modelport.backends.onnx.kernels.packing import PackedWeights, install, pack, replace_pending, write_packed
from modelport.backends.onnx.quantise.statistics import Activations
from modelport.backends.onnx.quantise.switchboard import Switchboard
from modelport.core.job import Built, Job
from modelport.core.progress import tell
from modelport.quantise.by_divergence import choose_narrow
from modelport.quantise.cases import Clock, scratch

_WAYS = {"int8": (Arithmetic.INT8_GROUPS, Arithmetic.INT16), "int4": (Arithmetic.INT4_GROUPS, Arithmetic.INT8_GROUPS)}
_SAMPLE_BYTES = {"int8": 400 << 20, "int4": 2 << 30}
_AIM = 0.85  # Of the gate's limit, since the hold-out is other text.
_LARGE_TABLE = 1 << 20


def run(job: Job) -> Built:
    """`options["precision"]` is int8 or int4. An encoder has no cache, and gets the usual mix."""
    assert job.parent is not None
    if not cached_path(job.parent).exists():
        return mixed.run(job)
    clock, precision, model = Clock(job.seconds), job.options["precision"], lower(job.parent)
    assert model is not None
    fusions, (narrow, wide) = describe_fusions(model), _WAYS[precision]
    _narrow_caches(model.graph)
    for node, layer in pending_layers(model.graph):
        if layer.window or node.graph is not model.graph:
            install(node, layer, pack(layer, Arithmetic.INT16))
    layers = [layer for _, layer in pending_layers(model.graph)]
    _narrow_tables(model.graph, layers)
    with scratch(job) as folder:
        seen = _observe(model, job, folder, clock) if job.calibration and layers else {}
        in_narrow, in_wide = _pack_all(layers, narrow, seen, job), _pack_all(layers, wide, {}, job)
        is_narrow = [True] * len(layers)
        if job.search and layers:
            board = _switchboard(_entry_of(model, job), layers, in_narrow, in_wide)
            aim = _AIM * job.gate.kl_limit(precision) * 10 ** (-job.options.get("margin_db", 0) / 10)
            sizes = [layer.inputs * layer.columns for layer in layers]
            is_narrow = choose_narrow(board.open(folder, job.threads), sizes, job.search, aim, clock)
    chosen = {each: (in_narrow if flag else in_wide)[each] for each, flag in zip(layers, is_narrow, strict=True)}
    install_with_lookups(model.graph, chosen.__getitem__)
    save_lowered(model, job.target, job.signature)
    rest = f", and the most sensitive in {wide.precision}" if not all(is_narrow) else ""
    return Built(f"{fusions}; {sum(is_narrow)} of {len(layers)} layers in {precision} groups{rest}; cache in fp16")


def _narrow_caches(graph: ir.Graph) -> None:
    for node in [node for node in graph if (node.domain, node.op_type) == (DOMAIN, "CacheWriteFp32")]:
        node.op_type = "CacheWriteFp16"
        for cache, written in zip(node.inputs[4:6], node.outputs, strict=True):
            assert cache is not None
            cache.type = written.type = ir.TensorType(ir.DataType.FLOAT16)
            for reader in written.consumers():
                if is_op(reader, "Slice"):
                    write = Writer(reader)
                    replace(reader.outputs[0], write("Cast", write("Slice", *reader.inputs), to=int(FLOAT)))
                    discard(reader)
                elif reader.domain == DOMAIN:
                    reader.op_type = "CacheAttentionFp16"


def _narrow_tables(graph: ir.Graph, layers: Sequence[FusedLayer]) -> None:
    """Large embeddings that are no layer's weights. A token reads one row, so 8 bits cost it no time."""
    tied = {node for layer in layers for node in tied_lookups(graph, layer)}
    for node in list(graph):
        if node not in tied and (table := table_of(node)) is not None and table.size >= _LARGE_TABLE:
            layer = new_layer(table.T, None)
            replace(
                node.outputs[0],
                write_lookup(Writer(node), operand(node, 1), layer, pack(layer, Arithmetic.INT8_GROUPS)),
            )
            discard(node)


def _entry_of(model: ir.Model, job: Job) -> ir.Model:
    """A copy that takes the entry's samples, with the same pending layers."""
    entry = model.clone()
    as_entry(entry, job.signature)
    keep_first_output(entry.graph)
    return entry


def _observe(model: ir.Model, job: Job, folder: Path, clock: Clock) -> dict[FusedLayer, Activations | None]:
    tell("running the calibration text")
    entry, most = _entry_of(model, job), _SAMPLE_BYTES[job.options["precision"]]
    layers = [layer for _, layer in pending_layers(entry.graph)]
    wide = lambda number: pack(layers[number], Arithmetic.INT16)  # noqa: E731
    return dict(zip(layers, mixed.observe_layers(entry, wide, job, folder, Clock(job.seconds / 2), most), strict=True))


def _pack_all(
    layers: Sequence[FusedLayer], arithmetic: Arithmetic, seen: dict[FusedLayer, Activations | None], job: Job
) -> dict[FusedLayer, PackedWeights]:
    """It uses up what was `seen`. The largest go first, so that no thread is left with one at the end."""
    packed, order = {}, sorted(layers, key=lambda layer: -layer.inputs * layer.columns)
    with ThreadPoolExecutor(job.threads) as pool:
        results = pool.map(lambda layer: pack(layer, arithmetic, seen=seen.pop(layer, None)), order)
        for layer, result in zip(order, results, strict=True):
            packed[layer] = result
            tell(f"rounding the weights of layer {len(packed)} of {len(layers)} to {arithmetic.precision}")
    return packed


def _switchboard(
    entry: ir.Model, layers: Sequence[FusedLayer], *sides: Mapping[FusedLayer, PackedWeights]
) -> Switchboard:
    board = Switchboard(entry, len(layers))
    for node, layer in pending_layers(entry.graph):
        number = layers.index(layer)
        for lookup in tied_lookups(entry.graph, layer):
            reads = (functools.partial(_looked_up, lookup, layer, side[layer]) for side in sides)
            replace(lookup.outputs[0], board.switch(number, lookup, *reads)[0])
            discard(lookup)
        products = (functools.partial(write_packed, pending=node, layer=layer, packed=side[layer]) for side in sides)
        replace_pending(node, board.switch(number, node, *products))
    return board


def _looked_up(lookup: ir.Node, layer: FusedLayer, packed: PackedWeights, write: Writer) -> list[ir.Value]:
    return [write_lookup(write, operand(lookup, 1), layer, packed)]
