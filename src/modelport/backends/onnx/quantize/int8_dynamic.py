"""Dynamic int8 for matrix products: the fastest mix of schemes that passes the gate."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx_ir as ir

from modelport.backends.onnx.graph.files import load_model, save_model
from modelport.backends.onnx.graph.nodes import Writer, clean, rewrite
from modelport.backends.onnx.quantize.int8_products import (
    IntegerWeights,
    quantize,
    replace_layer,
    write_float_layer,
    write_integer_layer,
)
from modelport.backends.onnx.quantize.layers import Layer, find_layers
from modelport.backends.onnx.quantize.noise import Smoothing
from modelport.backends.onnx.quantize.schemes import Scheme, first_choice, list_choices, plainest_choice
from modelport.backends.onnx.quantize.statistics import Activations, Watched, observe
from modelport.backends.onnx.quantize.switchboard import Side, Switchboard
from modelport.backends.onnx.rewrites.activations import fold_affine_into_norm
from modelport.backends.onnx.sessions import open_call
from modelport.build.core.job import Built, Job
from modelport.build.quantize.cases import Call, Quota, scratch
from modelport.build.quantize.mix import Choice, attempt, improve, starting_point
from modelport.runtime.core.progress import tell
from modelport.runtime.core.tensors import Array

_TOO_LITTLE = "no matrix product does enough work to gain from int8"


def run(job: Job) -> Built:
    assert job.parent is not None
    quota, model = Quota(job.calls), load_model(job.parent)
    if model.opset_imports.get("", 0) < 11:
        return Built(declined="dynamic int8 needs opset 11 or later")
    if not (layers := find_layers(model.graph)):
        return Built(declined="no matrix product is large enough to gain from int8")
    if not job.calibration:
        plain = [Choice(Scheme(Smoothing()), 0.0)] * len(layers)
        _Mixer(job, model, [None] * len(layers)).write(plain, job.target)
        return Built(note=f"{len(layers)} layers in int8, without calibration")
    saturates = job.saturates_int8
    with scratch(job) as folder:
        copy = model.clone()
        watched = [Watched(layer.source, layer.inputs, layer.products[0].node) for layer in find_layers(copy.graph)]
        seen = observe(copy, watched, job, folder, quota.share(0.2))
        if job.draft:
            return _draft(job, model, [plainest_choice(*pair, saturates) for pair in zip(layers, seen, strict=True)])
        with ThreadPoolExecutor(job.threads) as pool:
            schemes = list(pool.map(functools.partial(list_choices, saturates=saturates), layers, seen))
        options, mix = starting_point(schemes, list(map(first_choice, schemes)), job)
        if all(choice.how is None for choice in mix):
            return Built(declined=_TOO_LITTLE)
        mixer = _Mixer(job, model, seen)
        best = improve(mixer, options, attempt(mixer, mix, job, folder, quota), job, quota)
        return best.keep(job.target)


def _draft(job: Job, model: ir.Model, mix: Sequence[Choice[Scheme]]) -> Built:
    if not (count := sum(choice.how is not None for choice in mix)):
        return Built(declined=_TOO_LITTLE)
    _Mixer(job, model, [None] * len(mix)).write(mix, job.target)
    return Built(note=f"a draft with {count} of {len(mix)} layers in int8")


class _Mixer:
    """Rounded weights are kept from one mix to the next."""

    def __init__(self, job: Job, model: ir.Model, seen: Sequence[Activations | None]) -> None:
        self._job, self._model, self._seen = job, model, seen
        self.names = [f"product {layer.inputs} to {layer.outputs}" for layer in find_layers(model.graph)]
        self._rounded: dict[int, IntegerWeights] = {}

    def _prepare(self, mix: Sequence[Choice[Scheme]]) -> None:
        """Round a layer on each thread."""
        layers = find_layers(self._model.graph)
        with ThreadPoolExecutor(self._job.threads) as pool:
            for done, _ in enumerate(pool.map(self._round, range(len(mix)), layers, mix), 1):
                tell(f"rounding the weights of layer {done} of {len(mix)}")

    def _round(self, number: int, layer: Layer, choice: Choice[Scheme]) -> None:
        known = self._rounded.get(number)
        if choice.how and (known is None or known.smoothing is not choice.how.smoothing):
            self._rounded[number] = quantize(layer, choice.how.smoothing, self._seen[number], self._job.saturates_int8)

    def open(self, path: Path) -> Call:
        return open_call(path, self._job.threads)

    def write(self, mix: Sequence[Choice[Scheme]], path: Path) -> None:
        model = self._model.clone()
        for _, layer, quantized in self._quantized_layers(model, mix):
            replace_layer(layer, quantized(Writer(layer.products[0].node)))
        rewrite(model, fold_affine_into_norm)
        clean(model)
        save_model(model, path)

    def harm(self, mix: Sequence[Choice[Scheme]], cases: Sequence[Path], quota: Quota) -> Array:
        model = self._model.clone()
        board = Switchboard(model, len(mix))
        for number, layer, quantized in self._quantized_layers(model, mix):
            in_float = functools.partial(write_float_layer, layer=layer)
            replace_layer(layer, board.switch(number, layer.products[0].node, quantized, in_float))
        return board.measure(self._job, cases, quota)

    def _quantized_layers(self, model: ir.Model, mix: Sequence[Choice[Scheme]]) -> Iterator[tuple[int, Layer, Side]]:
        self._prepare(mix)
        # Backwards, since one layer's result may be the next one's input.
        for number, layer in reversed(list(enumerate(find_layers(model.graph)))):
            if (scheme := mix[number].how) is None:
                continue
            weights = self._rounded[number]
            write = functools.partial(write_integer_layer, layer=layer, weights=weights, per_row=scheme.per_row)
            yield number, layer, write
