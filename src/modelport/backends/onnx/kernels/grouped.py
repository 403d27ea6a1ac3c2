"""The kernels for an entry that generates: weights in groups, as few bits as the gate allows, and an fp16 KV cache."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias

import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import FLOAT, Writer, discard, is_op, keep_first_output, operand, replace
from modelport.backends.onnx.kernels import mixed
from modelport.backends.onnx.kernels.choices import best_smoothing, int8_on
from modelport.backends.onnx.kernels.fused import FusedLayer, new_layer, pending_layers
from modelport.backends.onnx.kernels.kv_cache_form import as_entry
from modelport.backends.onnx.kernels.lookup import (
    install_lookup,
    install_with_lookups,
    table_of,
    tied_lookups,
    write_lookup,
)
from modelport.backends.onnx.kernels.lower import describe_fusions, lower, save_lowered
from modelport.backends.onnx.kernels.operators import Arithmetic
from modelport.backends.onnx.kernels.packing import PackedWeights, install, pack, replace_pending, write_packed
from modelport.backends.onnx.kernels.watching import observe_layers
from modelport.backends.onnx.quantize.statistics import Activations
from modelport.backends.onnx.quantize.switchboard import Switchboard
from modelport.build.core.job import Built, Job
from modelport.build.quantize.by_divergence import choose_sensitive
from modelport.build.quantize.cases import Quota, scratch
from modelport.build.quantize.earlier import earlier_layers, is_repeated
from modelport.runtime.bundle.build_record import LayerRecord
from modelport.runtime.core.progress import tell
from modelport.runtime.engines.kv_cache_names import KEPT, cached_path
from modelport.runtime.engines.onnx.kernels import DOMAIN, chosen_path

_SAMPLE_BYTES = {"int8": 400 << 20, "int4": 2 << 30}
# Shares of the gate's limit. The hold-out is other text, and in int8 the wider layers add noise that counts.
_AIMS = {"int8": 0.5, "int4": 0.85}
_ENCODER_MARGIN_DB = 5.0  # Its outputs have thousands of channels, of which the worst must pass on other samples too.
_LARGE_TABLE = 1 << 20

Ways: TypeAlias = dict[FusedLayer, tuple[Arithmetic, Arithmetic]]
Seen: TypeAlias = dict[FusedLayer, Activations | None]
Packed: TypeAlias = dict[FusedLayer, PackedWeights]


def run(job: Job) -> Built:
    """`options["precision"]` is int8 or int4. An encoder has no KV cache, and gets the usual mix.

    One whose own outputs the gate judges needs a margin for that.
    """
    assert job.parent is not None
    if job.feeds_generation:
        return mixed.run(job)
    if not cached_path(job.parent).exists():
        return mixed.run(dataclasses.replace(job, options=job.options | {"margin_db": _ENCODER_MARGIN_DB}))
    quota, model = Quota(job.calls), lower(job.parent)
    assert model is not None
    fusions = describe_fusions(model)
    _narrow_caches(model.graph)
    for node, layer in pending_layers(model.graph):
        if layer.window or node.graph is not model.graph:
            install(node, layer, pack(layer, Arithmetic.INT16))
    ways = _ways(model.graph, job)
    _narrow_tables(model.graph, list(ways))
    with scratch(job) as folder:
        packed = _search(model, ways, job, folder, quota)
    install_with_lookups(model.graph, packed.__getitem__)
    save_lowered(model, job.target, job.signature)
    kinds = Counter(
        each.arithmetic.precision + " groups" * bool(each.arithmetic.group_bits) for each in packed.values()
    )
    listed = ", ".join(f"{kind} ×{count}" for kind, count in kinds.items())
    layers = tuple(_record(layer, packed[layer].arithmetic) for layer in ways)
    return Built(f"{fusions}; layers in {listed}; KV cache in fp16", layers=layers)


def _record(layer: FusedLayer, arithmetic: Arithmetic) -> LayerRecord:
    return LayerRecord(layer.title, arithmetic.precision, "groups" * bool(arithmetic.group_bits))


def _search(model: ir.Model, ways: Ways, job: Job, folder: Path, quota: Quota) -> Packed:
    """Each layer is measured against int16, which is quick to make and hardly differs from fp32."""
    precise = _pack_all(dict.fromkeys(ways, Arithmetic.INT16), {}, job)
    seen = _observe(model, precise, job, folder) if job.calibration and ways else {}
    earlier = dict(zip(ways, earlier_layers(job, len(ways)) or (), strict=False))
    first = {
        layer: wide if earlier.get(layer) == _record(layer, wide) else narrow for layer, (narrow, wide) in ways.items()
    }
    packed = _pack_all(first, seen, job)
    if not job.search or not ways or is_repeated(job, len(ways)):
        return packed
    precision, layers = job.options["precision"], list(ways)
    aim = _AIMS[precision] * job.gate.kl_limit(precision) * 10 ** (-job.options.get("quieter_db", 0) / 10)
    with_only = _switchboard(_entry_of(model, job), layers, packed, precise).open(folder, job.threads)
    del precise
    sensitive = choose_sensitive(with_only, [layer.inputs * layer.columns for layer in layers], job.search, aim, quota)
    return packed | _pack_all({layers[number]: ways[layers[number]][1] for number in sensitive}, seen, job)


def _ways(graph: ir.Graph, job: Job) -> Ways:
    """For each layer, the fastest, and the one for a layer that is too sensitive for that.

    Rounding the rows to bytes too makes a prompt faster. It gains nothing in a layer that sees one token at a time, as
    the last does, and every layer of an encoder-decoder model.
    """
    layers = [layer for _, layer in pending_layers(graph)]
    if job.options["precision"] == "int4":
        return dict.fromkeys(layers, (Arithmetic.INT4_GROUPS, Arithmetic.INT8_GROUPS))
    ways = dict.fromkeys(layers, (Arithmetic.INT8_GROUPS, Arithmetic.INT16))
    if any(value.name == KEPT for value in graph.inputs) and job.search and not job.options.get("quieter_db"):
        in_bytes = int8_on(job.kernels_path or chosen_path()), Arithmetic.INT8_GROUPS
        ways |= {layer: in_bytes for layer in layers[:-1] if not tied_lookups(graph, layer)}
    return ways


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
            install_lookup(node, layer, pack(layer, Arithmetic.INT8_GROUPS))


def _entry_of(model: ir.Model, job: Job) -> ir.Model:
    """A copy that takes the entry's samples, with the same pending layers."""
    entry = model.clone()
    as_entry(entry, job.signature)
    keep_first_output(entry.graph)
    return entry


def _observe(model: ir.Model, precise: Packed, job: Job, folder: Path) -> Seen:
    tell("running the calibration text")
    entry, most = _entry_of(model, job), _SAMPLE_BYTES[job.options["precision"]]
    layers = [layer for _, layer in pending_layers(entry.graph)]
    packed = [precise[layer] for layer in layers]
    found = observe_layers(entry, packed.__getitem__, job, folder, Quota(job.calls / 2), most)
    return dict(zip(layers, found, strict=True))


def _pack_all(ways: Mapping[FusedLayer, Arithmetic], seen: Seen, job: Job) -> Packed:
    """Pack every layer, the largest first, so that no thread is left with one at the end."""

    def pack_one(layer: FusedLayer) -> PackedWeights:
        arithmetic, rows = ways[layer], seen.get(layer)
        smoothing = best_smoothing(layer, rows, arithmetic) if rows and arithmetic.rounds_rows_to_bytes else None
        return pack(layer, arithmetic, smoothing, rows)

    packed, order = {}, sorted(ways, key=lambda layer: -layer.inputs * layer.columns)
    with ThreadPoolExecutor(job.threads) as pool:
        for layer, result in zip(order, pool.map(pack_one, order), strict=True):
            packed[layer] = result
            tell(f"rounding the weights of layer {len(packed)} of {len(order)} to {result.arithmetic.precision}")
    return packed


def _switchboard(entry: ir.Model, layers: Sequence[FusedLayer], *sides: Packed) -> Switchboard:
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
