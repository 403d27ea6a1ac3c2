"""Exact rewrites for ONNX Runtime's CPU provider. The result uses its contrib operators."""

from collections import Counter
from typing import Literal, TypeAlias

import onnx_ir as ir

from modelport.backends.onnx.graph.files import load_model, save_model
from modelport.backends.onnx.graph.nodes import Rule, clean, rewrite
from modelport.backends.onnx.rewrites import activations, attention, convolutions
from modelport.backends.onnx.rewrites.tidy import settle
from modelport.backends.onnx.sessions import open_model
from modelport.build.core.job import Built, Job
from modelport.build.quantize.cases import Clock, race, scratch, search_cases
from modelport.runtime.core.tensors import read_case

Form: TypeAlias = Literal["products", "lifted"]

_MAX_RACE_SECONDS = 4.0
# Products keep a near tie: they are the form that int8 can speed up.
_LIFTED_MUST_TAKE = 0.93

_AS_PRODUCTS: dict[str, Rule] = {
    "normalized convolution": convolutions.normalized_conv_as_product,
    "convolution as product": convolutions.conv_as_product,
    "convolution in 2-D": convolutions.lift_grouped_to_2d,
}
_LIFTED: dict[str, Rule] = {"convolution in 2-D": convolutions.lift_to_2d}


def run(job: Job, form: Form | None = None) -> Built:
    """With no `form` for 1-D convolutions, the two are timed."""
    assert job.parent is not None
    clock, model = Clock(job.seconds), load_model(job.parent)
    settle(model)
    counts = _apply(model, {"layer norm": activations.fuse_layer_norm, "GELU": activations.fuse_gelu})
    counts += _apply(model, {"affine": activations.fold_affine_into_norm, "attention": attention.fuse_attention})
    model, chosen = _choose_convolutions(model, job, clock, form)
    counts += chosen
    if kept_apart := rewrite(model, activations.keep_residual_apart):
        counts["residual"] = kept_apart
    if not counts:
        return Built(declined="nothing to fuse")
    clean(model)
    save_model(model, job.target)
    return Built(note=", ".join(f"{name} ×{count}" for name, count in counts.items()))


def _apply(model: ir.Model, rules: dict[str, Rule]) -> Counter[str]:
    counts = +Counter({name: rewrite(model, rule) for name, rule in rules.items()})
    if counts:
        rewrite(model, convolutions.sink_transpose)
        settle(model)
    return counts


def _choose_convolutions(model: ir.Model, job: Job, clock: Clock, form: Form | None) -> tuple[ir.Model, Counter[str]]:
    cases = search_cases(job)
    if form is not None or not cases:
        return model, _apply(model, _LIFTED if form == "lifted" else _AS_PRODUCTS)
    lifted = model.clone()
    lifted_counts = _apply(lifted, _LIFTED)
    counts = _apply(model, _AS_PRODUCTS) if lifted_counts else lifted_counts
    if counts == lifted_counts or clock.left < job.seconds / 2:
        return model, counts
    with scratch(job) as folder:
        calls = [open_model(option, folder, job.threads) for option in (model, lifted)]
        limit = Clock(min(_MAX_RACE_SECONDS, clock.left / 2))
        as_products, in_2d = race(calls, [read_case(cases[0]).inputs], limit)
    return (lifted, lifted_counts) if in_2d < _LIFTED_MUST_TAKE * as_products else (model, counts)
