"""The kernels with the fastest mix of int8, 16-bit and fp32 layers that passes the gate."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx_ir as ir

from modelport.backends.onnx.kernels.choices import Way, fastest_way, fastest_wide_on, int8_on, list_ways
from modelport.backends.onnx.kernels.fused import FusedLayer, pending_layers
from modelport.backends.onnx.kernels.lower import NOTHING_TO_DO, describe_fusions, lower, save_lowered
from modelport.backends.onnx.kernels.operators import Arithmetic
from modelport.backends.onnx.kernels.packing import (
    PackedWeights,
    install,
    pack,
    pack_winograd,
    replace_pending,
    write_packed,
)
from modelport.backends.onnx.kernels.patterns.padding import skip_padding
from modelport.backends.onnx.kernels.uncalibrated import settle_the_rest
from modelport.backends.onnx.kernels.watching import assumed, observe_layers
from modelport.backends.onnx.quantize.statistics import Activations
from modelport.backends.onnx.quantize.switchboard import Switchboard
from modelport.backends.onnx.sessions import open_call
from modelport.build.core.job import Built, Job
from modelport.build.quantize.cases import Call, Quota, scratch
from modelport.build.quantize.mix import Choice, attempt, improve, starting_point
from modelport.runtime.core.progress import tell
from modelport.runtime.core.rows import SKIP_PADDING
from modelport.runtime.core.tensors import Array
from modelport.runtime.engines.onnx.kernels import chosen_path

_HOPELESS_DB = 2.0
_TOO_LITTLE = "no layer does enough work to gain from int8"


def run(job: Job) -> Built:
    """With the option `without_int8`, or on made-up samples, no layer has under 16 bits."""
    assert job.parent is not None
    quota, path = Quota(job.calls), job.kernels_path or chosen_path()
    if (model := lower(job.parent)) is None:
        return Built(declined=NOTHING_TO_DO)
    fusions, wide = describe_fusions(model), fastest_wide_on(path)
    mask = job.padding_mask
    if mask and not skip_padding(model.graph, mask, job.signature):
        mask = None
    has_switch = any(value.name == SKIP_PADDING for value in model.graph.inputs)
    built = functools.partial(Built, skipped_padding=mask, has_padding_switch=has_switch)
    settle_the_rest(model, path)
    if not (layers := [layer for _, layer in pending_layers(model.graph)]):
        return Built(declined=_TOO_LITTLE)
    mixer = _Mixer(job, model, wide)
    if job.draft:
        mixer.write([fastest_way(layer, path) for layer in layers], job.target)
        return built(f"{fusions}; a draft with each layer in its fastest precision")
    if not job.calibration:
        mix = [Choice(Way(int8_on(path)), 0.0)] * len(layers)
        mixer.write(mix, job.target)
        records = tuple(map(Choice.record, mix, mixer.names))
        return built(f"{fusions}; {len(layers)} layers in int8, without calibration", layers=records)
    with scratch(job) as folder:
        seen = mixer.observe(folder, quota.share(0.2))
        inner = [node.graph is not model.graph for node, _ in pending_layers(model.graph)]
        seen = [assumed(layer) if is_inner else each for layer, each, is_inner in zip(layers, seen, inner, strict=True)]
        with_int8 = not (job.options.get("without_int8") or job.has_made_up_samples)
        ways_of = functools.partial(list_ways, path=path, with_int8=with_int8)
        with ThreadPoolExecutor(job.threads) as pool:
            ways = list(pool.map(ways_of, layers, seen))
        options, mix = starting_point(ways, [choices[0] for choices in ways], job)
        if all(choice.how is None for choice in mix):
            return Built(declined=_TOO_LITTLE)
        best = improve(mixer, options, attempt(mixer, mix, job, folder, quota), job, quota)
        if best.forecast.spare_db < -_HOPELESS_DB and (widened := _without_int8(options)) != best.mix:
            best = max(best, attempt(mixer, widened, job, folder, quota), key=lambda tried: tried.merit)
        kept = best.keep(job.target)
        return built(f"{fusions}; {kept.note}", layers=kept.layers, int8_share=_int8_share(best.mix, ways))


def _int8_share(mix: Sequence[Choice[Way]], ways: Sequence[Sequence[Choice[Way]]]) -> float:
    """Of the layers' time in fp32, the share of those that the gate allows in int8, or that gain nothing from it."""
    in_fp32 = [choices[-1].time for choices in ways]
    widened = [
        time
        for time, choice, (fastest, *_) in zip(in_fp32, mix, ways, strict=True)
        if fastest.record("").precision == "int8" != choice.record("").precision
    ]
    return 1 - sum(widened) / sum(in_fp32)


def _without_int8(options: Sequence[Sequence[Choice[Way]]]) -> list[Choice[Way]]:
    """For a search that ran out of trials far from the gate."""
    return [next(each for each in choices if each.how is None or each.precision != "int8") for choices in options]


class _Mixer:
    """Packed weights are kept from one mix to the next. The others are measured against the `wide` arithmetic."""

    def __init__(self, job: Job, model: ir.Model, wide: Arithmetic) -> None:
        self._job, self._model, self._wide = job, model, Way(wide)
        self._layers = [layer for _, layer in pending_layers(model.graph)]
        self.names = [layer.title for layer in self._layers]
        self._seen: Sequence[Activations | None] = [None] * len(self._layers)
        self._packed: dict[tuple[int, Arithmetic, bool], PackedWeights] = {}

    def _pack(self, number: int, way: Way | None) -> PackedWeights:
        layer = self._layers[number]
        if way is None or way.arithmetic is Arithmetic.FP32:
            return pack(layer, Arithmetic.FP32)  # As large as the model, and quick to make again.
        if (key := (number, way.arithmetic, way.is_winograd)) not in self._packed:
            seen = self._seen[number]
            self._packed[key] = (
                pack_winograd(layer) if way.is_winograd else pack(layer, way.arithmetic, way.smoothing, seen)
            )
        return self._packed[key]

    def _copy(self) -> tuple[ir.Model, list[tuple[int, ir.Node, FusedLayer]]]:
        model = self._model.clone()
        return model, [(number, *pair) for number, pair in enumerate(pending_layers(model.graph))]

    def observe(self, folder: Path, quota: Quota) -> Sequence[Activations | None]:
        wide = functools.partial(self._pack, way=self._wide)
        self._seen = observe_layers(self._model.clone(), wide, self._job, folder, quota)
        return self._seen

    def _prepare(self, mix: Sequence[Choice[Way]]) -> None:
        """Round a layer on each thread."""
        with ThreadPoolExecutor(self._job.threads) as pool:
            for done, _ in enumerate(pool.map(self._pack, range(len(mix)), (choice.how for choice in mix)), 1):
                tell(f"rounding the weights of layer {done} of {len(mix)}")

    def open(self, path: Path) -> Call:
        return open_call(path, self._job.threads, kernels=True)

    def write(self, mix: Sequence[Choice[Way]], path: Path) -> None:
        self._prepare(mix)
        model, pending = self._copy()
        for number, node, layer in pending:
            install(node, layer, self._pack(number, mix[number].how))
        save_lowered(model, path, self._job.signature)

    def harm(self, mix: Sequence[Choice[Way]], cases: Sequence[Path], quota: Quota) -> Array:
        model, pending = self._copy()
        board = Switchboard(model, len(mix))
        for number, node, layer in pending:
            chosen, wide = (
                functools.partial(write_packed, pending=node, layer=layer, packed=self._pack(number, way))
                for way in (mix[number].how or self._wide, self._wide)
            )
            replace_pending(node, board.switch(number, node, chosen, wide))
        return board.measure(self._job, cases, quota)
