"""Rewrite a graph of standard operators for the kernels. Its layers are left pending, with no arithmetic yet."""

import functools
from collections import Counter
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from modelport.backends.onnx.graph.files import load_model, save_model
from modelport.backends.onnx.graph.nodes import Writer, attribute, clean, constant, forget_inner_axes, is_op, rewrite
from modelport.backends.onnx.kernels.functions.define import LEAST_OPSET, define_functions
from modelport.backends.onnx.kernels.fused import pending_layers
from modelport.backends.onnx.kernels.kv_cache_form import save_both
from modelport.backends.onnx.kernels.operators import Arithmetic
from modelport.backends.onnx.kernels.packing import install, pack
from modelport.backends.onnx.kernels.patterns import attention, convolutions, layout, spectra
from modelport.backends.onnx.kernels.patterns.chaining import fuse_chains
from modelport.backends.onnx.kernels.patterns.neighbours import fuse_neighbours
from modelport.backends.onnx.kernels.patterns.norms import norm_as_kernel
from modelport.backends.onnx.kernels.patterns.products import grouped_product_as_layer, product_as_layer
from modelport.backends.onnx.kernels.patterns.recurrent import recurrent_as_layers
from modelport.backends.onnx.quantize.layers import MIN_WEIGHTS
from modelport.backends.onnx.rewrites import activations, simplify
from modelport.backends.onnx.rewrites.channels_last import fold_padding
from modelport.backends.onnx.rewrites.convolutions import normalized_conv_as_product
from modelport.backends.onnx.rewrites.mends import without_centring
from modelport.backends.onnx.rewrites.tidy import settle
from modelport.runtime.core.errors import StepError, first_line
from modelport.runtime.core.signature import Signature
from modelport.runtime.engines.kv_cache_names import FILLED, cached_path
from modelport.runtime.engines.onnx.kernels import DOMAIN

NOTHING_TO_DO = (
    "the graph has no large matrix product, convolution or recurrent layer, no attention and no Fourier transform"
)


def lower(path: Path) -> ir.Model | None:
    """None if the kernels have nothing to do. Shapes cannot be inferred through them, so it is not settled again.

    Of an entry that has a cached form, that form is lowered.
    """
    has_kv_cache = cached_path(path).exists()
    model = _at_least_opset(cached_path(path) if has_kv_cache else path)
    settle(model)
    if has_kv_cache:
        rewrite(model, _view_tied_weights)
    changed = rewrite(model, activations.fuse_layer_norm, activations.fuse_gelu)
    if changed:
        settle(model)
    changed = rewrite(model, activations.fold_affine_into_norm)
    if changed + rewrite(model, normalized_conv_as_product):
        settle(model)
    rewrite(model, spectra.convolution_as_spectrum, spectra.stages_as_spectrum, spectra.fuse_power)
    # The runtime sums one row in another order than several, so a generation's scores would depend on its batch.
    as_layer = functools.partial(product_as_layer, least_weights=1) if has_kv_cache else product_as_layer
    rewrite(model, attention.scale_each_product, attention.attention_as_kernel, as_layer)
    if not has_kv_cache:
        rewrite(model, recurrent_as_layers, grouped_product_as_layer)
    if (
        sum(_count_weights(node) for node in model.graph.all_nodes() if is_op(node, "Conv", "ConvTranspose"))
        >= MIN_WEIGHTS
    ):
        _with_channels_last(model)
    for _ in range(2):
        rewrite(model, simplify.merge_transposes, simplify.drop_no_op, simplify.merge_reshapes)
    clean(model)
    fuse_neighbours(model.graph)
    rewrite(model, attention.read_in_place)
    if not any(node.domain == DOMAIN for node in model.graph.all_nodes()):
        return None
    if not has_kv_cache:
        rewrite(model, norm_as_kernel)
        fuse_chains(model.graph)
    rewrite(model, activations.keep_residual_apart)
    for node, layer in pending_layers(model.graph):
        if layer.is_depthwise:
            install(node, layer, pack(layer, Arithmetic.FP32))
    layout.shield_resizing(model.graph)
    clean(model)
    return model


def _with_channels_last(model: ir.Model) -> None:
    rewrite(model, fold_padding, without_centring, layout.spell_out_batch_norm)
    rewrite(model, convolutions.convolution_as_layer, convolutions.transposed_as_layer)
    rewrite(model, layout.keep_channels_last, simplify.merge_transposes, simplify.drop_no_op)
    rewrite(model, layout.reduction_as_kernel)


def _view_tied_weights(node: ir.Node) -> ir.Value | None:
    """Folding leaves these alone, since the file would hold them twice. Once they are packed, it holds them once."""
    table = constant(node.inputs[0]) if is_op(node, "Transpose") else None
    return None if table is None else Writer(node).constant(table.transpose(attribute(node, "perm")))


def _count_weights(conv: ir.Node) -> int:
    weight = conv.inputs[1]
    return weight.const_value.size if weight is not None and weight.const_value is not None else 0


def _at_least_opset(path: Path) -> ir.Model:
    model = load_model(path)
    if (opset := model.opset_imports.get("", LEAST_OPSET)) >= LEAST_OPSET:
        return model
    try:
        converted = onnx.version_converter.convert_version(ir.to_proto(model), LEAST_OPSET)
    except Exception as error:  # The converter's errors share no base class.
        raise StepError(
            f"the kernels need opset {LEAST_OPSET}, and opset {opset} does not convert: {first_line(error)}"
        ) from error
    model = ir.from_proto(converted)
    ir.external_data.set_base_dir(model.graph, path.parent)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)  # Attributes became inputs.
    return model


def describe_fusions(model: ir.Model) -> str:
    layers = [layer for _, layer in pending_layers(model.graph)]
    counts = Counter(
        "recurrent layer" if each.recurrence else "convolution" if each.window else "product" for each in layers
    )
    counts["norm"] = sum(layer.norm is not None for layer in layers)
    names = {"AttentionFp32": "attention", "AttentionInt16": "attention", "Spectrum": "FFT", "Depthwise": "convolution"}
    names |= {"CacheAttentionFp32": "attention", "ChainedDepthwise": "convolution", "Norm": "norm", "Moments": "norm"}
    counts.update(
        names[node.op_type] for node in model.graph.all_nodes() if node.domain == DOMAIN and node.op_type in names
    )
    return "kernels for " + ", ".join(f"{name} ×{count}" for name, count in counts.items() if count)


def save_lowered(model: ir.Model, path: Path, signature: Signature) -> None:
    """Save a lowered model, in which no layer may be pending."""
    clean(model)
    define_functions(model)
    if any(value.name == FILLED for value in model.graph.inputs):
        forget_inner_axes(model)
        save_both(model, path, signature)
    else:
        save_model(model, path)
