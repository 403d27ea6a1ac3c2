"""Exact clean-up of an exported graph, in standard operators only."""

import onnx_ir as ir
from onnx_ir.passes import common

from modelport.backends.onnx.graph.files import load_model, save_model
from modelport.backends.onnx.graph.nodes import clean, rewrite
from modelport.backends.onnx.rewrites import fourier, simplify
from modelport.backends.onnx.rewrites.fold import fold_constants
from modelport.backends.onnx.rewrites.measuring import drop_only_measured
from modelport.backends.onnx.rewrites.select_early import select_early
from modelport.build.core.job import Built, Job

_MAX_ROUNDS = 8


def run(job: Job) -> Built:
    assert job.parent is not None
    model = load_model(job.parent)
    before = model.graph.num_nodes()
    tidy(model)
    save_model(model, job.target)
    return Built(note=f"{before} operators to {model.graph.num_nodes()}")


def tidy(model: ir.Model) -> None:
    """Rewrite `model` in place. Inputs keep their names and axes, and outputs their names and order."""
    model.ir_version = max(model.ir_version, 4)  # Before that, every initializer had to be an input too.
    model.opset_imports.setdefault("", 18)
    if model.functions:
        common.InlinePass()(model)
    common.RemoveInitializersFromInputsPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.TopologicalSortPass()(model)
    settle(model)
    if drop_only_measured(model.graph):
        settle(model)
    if rewrite(model, fourier.stft_as_products, fourier.dft_as_products, select_early):
        settle(model)
        if rewrite(model, fourier.read_parts_in_place):
            settle(model)
    common.RemoveUnusedOpsetsPass()(model)
    _strip_provenance(model)


def settle(model: ir.Model) -> None:
    """Fold and simplify until nothing changes. Afterwards every value's shape can be trusted."""
    clean(model)
    for _ in range(_MAX_ROUNDS):
        fold_constants(model)
        common.DeduplicateInitializersPass(size_limit=64)(model)
        # The library's pass takes Bernoulli for a pure function.
        is_pure = not any(node.op_type == "Bernoulli" for node in model.graph)
        merged = is_pure and common.CommonSubexpressionEliminationPass()(model).modified
        if not rewrite(model, *simplify.RULES) and not merged:
            break
    else:
        fold_constants(model)
    clean(model)


def _strip_provenance(model: ir.Model) -> None:
    """Exporters note stack traces, and with them the paths of the machine that they ran on."""
    model.doc_string = None
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
        holders: list[ir.Graph | ir.Node | ir.Value] = [graph, *graph, *values]
        for holder in holders:
            holder.doc_string = None
            holder.metadata_props.clear()
