"""Choose how to run each layer: the least time for which the model's outputs still pass the gate."""

import dataclasses
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np

from modelport.build.core.job import Built, Job
from modelport.build.quantize.cases import Call, Quota
from modelport.build.quantize.earlier import bits_of, earlier_layers, is_repeated
from modelport.build.quantize.forecast import MARGIN_DB, Forecast, predict
from modelport.runtime.bundle.build_record import LayerRecord
from modelport.runtime.core.progress import tell
from modelport.runtime.core.tensors import Array
from modelport.runtime.core.tolerance import MAX_SNR_DB

_MAX_TRIALS = 7
_CLOSE_ENOUGH_DB = 0.5
_HARDLY_FASTER = 1.03
# A quieter mix is likelier to pass on other samples. That is worth this much time, and more if the verdict is doubtful.
_NEGLIGIBLE = 1.01
_INSURANCE = 1.10

_UNTRIED = Forecast(MAX_SNR_DB, 0.0, ())

How = TypeVar("How")


@dataclass(frozen=True)
class Choice(Generic[How]):
    """One way to run a layer; in float if `how` is None. `noise` is what it adds to the layer's own output."""

    how: How | None
    time: float
    noise: float = 0.0
    precision: str = "int8"
    method: str = ""

    def record(self, name: str) -> LayerRecord:
        return LayerRecord(name, "fp32") if self.how is None else LayerRecord(name, self.precision, self.method)


class Mixer(Protocol[How]):
    """A quantizer that can build the model with any choice for each layer. `names` are the layers'."""

    names: list[str]

    def write(self, mix: Sequence[Choice[How]], path: Path) -> None: ...

    def open(self, path: Path) -> Call: ...

    def harm(self, mix: Sequence[Choice[How]], cases: Sequence[Path], quota: Quota) -> Array:
        """[layers, outputs]: the noise that each layer alone adds to each output, under its choice."""


@dataclass(frozen=True)
class TriedMix(Generic[How]):
    """`calls` is what the trial took of the quota."""

    mix: Sequence[Choice[How]]
    forecast: Forecast
    path: Path
    calls: float
    layers: tuple[LayerRecord, ...]

    @property
    def merit(self) -> tuple[bool, float]:
        """A key to rank trials by. Of those that pass, the fastest is best; of the others, the closest."""
        passes = self.forecast.passes
        return passes, -_time(self.mix) if passes else self.forecast.spare_db

    def keep(self, target: Path) -> Built:
        """Move the artifact to `target`, and describe it."""
        for file in self.path.parent.iterdir():
            shutil.move(file, target.parent / file.name)
        origin = "as before" if self.forecast is _UNTRIED else f"{self.forecast.snr_db:.1f} dB in the search"
        return Built(f"{_describe(self.mix)}, {origin}", layers=self.layers)


def _describe(mix: Sequence[Choice[How]]) -> str:
    counts = Counter(choice.precision for choice in mix if choice.how is not None)
    in_int8 = f"{counts.pop('int8', 0)} of {len(mix)} layers in int8"
    return ", ".join([in_int8, *(f"{count} in {precision}" for precision, count in counts.items())])


def pareto_front(choices: Sequence[Choice[How]]) -> list[Choice[How]]:
    """From the fastest on, the choices that are clearly quieter than the one before."""
    front: list[Choice[How]] = []
    for choice in sorted(choices, key=lambda choice: (choice.time, choice.noise)):
        if np.isfinite(choice.noise) and (not front or choice.noise < 0.9 * front[-1].noise):
            front.append(choice)
    return front


def int8_or_float(count: int) -> list[list[Choice[bool]]]:
    """The options of layers that are either quantized or not, and alike in cost. Float includes two conversions."""
    return [[Choice(True, 1.0, 1.0), Choice(None, 2.7)] for _ in range(count)]


def starting_point(
    options: Sequence[Sequence[Choice[How]]], usual: Sequence[Choice[How]], job: Job
) -> tuple[list[Sequence[Choice[How]]], list[Choice[How]]]:
    """Each layer's options, and the first mix to try. If the job follows an earlier mix, no layer goes below that."""
    if (earlier := earlier_layers(job, len(options))) is None:
        return list(options), list(usual)
    left = [choices[_place_of(layer, choices) :] for choices, layer in zip(options, earlier, strict=True)]
    return left, [choices[0] for choices in left]


def _place_of(layer: LayerRecord, choices: Sequence[Choice[How]]) -> int:
    """The same choice, or else the fastest with as many bits. The last is float."""
    records = [choice.record(layer.name) for choice in choices]
    if layer in records:
        return records.index(layer)
    return next(place for place, each in enumerate(records) if bits_of(each.precision) >= bits_of(layer.precision))


def attempt(mixer: Mixer[How], mix: Sequence[Choice[How]], job: Job, folder: Path, quota: Quota) -> TriedMix[How]:
    """A mix that is only repeated is left for the gate to judge."""
    tell(f"trying {_describe(mix)}")
    before, path = quota.left, Path(tempfile.mkdtemp(dir=folder)) / job.target.name
    mixer.write(mix, path)
    quota.spend(job.calls_per_build)
    forecast = _UNTRIED if is_repeated(job, len(mix)) else predict(mixer.open(path), job, quota.share(0.4))
    layers = tuple(choice.record(name) for choice, name in zip(mix, mixer.names, strict=True))
    return TriedMix(mix, forecast, path, before - quota.left, layers)


def improve(
    mixer: Mixer[How], options: Sequence[Sequence[Choice[How]]], first: TriedMix[How], job: Job, quota: Quota
) -> TriedMix[How]:
    """If `first` will not do, measure each layer's harm; then predict a mix, try it, and correct the prediction.

    With the option `all_layers`, it always will. With `quieter_db`, the gate has refused the mix that was found without
    that option, so this one is to have that much less noise.
    """
    if first.forecast is _UNTRIED:
        return first
    if quieter_db := job.options.get("quieter_db"):
        higher = quieter_db + max(first.forecast.spare_db, 0)
        job = dataclasses.replace(
            job, options=job.options | {"margin_db": job.options.get("margin_db", MARGIN_DB) + higher}
        )
        forecast = dataclasses.replace(first.forecast, spare_db=first.forecast.spare_db - higher)
        first = dataclasses.replace(first, forecast=forecast)
    will_do = job.options.get("all_layers") or (first.forecast.passes and not first.forecast.doubtful)
    if will_do or quota.left < 2 * first.calls:
        return first
    before, folder = quota.left, first.path.parent.parent
    gains = _gains(mixer, first, Quota(min(0.4 * quota.left, quota.left - 1.5 * first.calls), quota))
    measuring, tried, best = before - quota.left, [first], first
    while not _is_settled(best, tried) and quota.left > 1.2 * tried[-1].calls:
        if len(tried) == 3 and not best.forecast.passes and quota.left > measuring + 4 * first.calls:
            # The estimates of what the other choices gain were off; measure them where the search has got to.
            again = _gains(mixer, tried[-1], Quota(measuring, quota))
            gains = np.where(again > 0, again, gains)
        mix = _quietest_mix(options, gains, _next_allowance(tried, gains), _NEGLIGIBLE)
        if any(mix == tried_mix.mix for tried_mix in tried) or all(choice.how is None for choice in mix):
            break
        tried.append(attempt(mixer, mix, job, folder, quota))
        loser, best = sorted((tried[-1], best), key=lambda tried_mix: tried_mix.merit)
        shutil.rmtree(loser.path.parent, ignore_errors=True)
    if best.forecast.passes and best.forecast.doubtful and quota.left > 1.2 * tried[-1].calls:
        narrow = [_short_of_float(choices, now) for choices, now in zip(options, best.mix, strict=True)]
        mix = _quietest_mix(narrow, gains, float(_noise(best.mix, gains).max()), _INSURANCE)
        if mix != best.mix and any(choice.how is not None for choice in mix):
            safer = attempt(mixer, mix, job, folder, quota)
            return safer if safer.forecast.passes and safer.forecast.snr_db > best.forecast.snr_db else best
    return best


def _short_of_float(choices: Sequence[Choice[How]], now: Choice[How]) -> Sequence[Choice[How]]:
    """For insurance, 16 bits are enough: the step from there to float costs much, and removes little noise."""
    has_wide = any(choice.how is not None and choice.precision != "int8" for choice in choices)
    return choices[:-1] if has_wide and now.how is not None else choices


def _is_settled(best: TriedMix[How], tried: Sequence[TriedMix[How]]) -> bool:
    """A passing mix is final once it is in doubt, has nothing to spare, or a mix that is hardly faster has missed."""
    missed = [_time(tried_mix.mix) for tried_mix in tried if not tried_mix.forecast.passes]
    is_tight = (
        not missed
        or best.forecast.doubtful
        or best.forecast.spare_db < _CLOSE_ENOUGH_DB
        or _time(best.mix) < _HARDLY_FASTER * max(missed)
    )
    return len(tried) >= _MAX_TRIALS or (best.forecast.passes and is_tight)


def _quietest_mix(
    options: Sequence[Sequence[Choice[How]]], gains: Array, allowed: float, slack: float
) -> list[Choice[How]]:
    """The quietest mix that takes at most `slack` times as long as the cheapest one within `allowed`."""
    mix = cheapest_mix(options, gains, allowed)
    limit = slack * _time(mix)
    for decibels in range(1, 19):
        quieter = cheapest_mix(options, gains, allowed * 10 ** (-decibels / 10))
        if _time(quieter) > limit:
            break
        mix = quieter
    return mix


def _gains(mixer: Mixer[How], tried_mix: TriedMix[How], quota: Quota) -> Array:
    """Scaled so that each output's noise is 1 where it has nothing to spare, since some bear more than others."""
    own = np.array([choice.noise or np.inf for choice in tried_mix.mix])
    harm = mixer.harm(tried_mix.mix, tried_mix.forecast.noisiest, quota)
    spares = np.array(tried_mix.forecast.spares or np.inf)
    scales = 10 ** (-np.maximum(spares, -MAX_SNR_DB) / 10) / np.maximum(harm.sum(0), 1e-100)
    return np.asarray(harm * (scales if scales.any() else 1) / own[:, None])


def _time(mix: Sequence[Choice[How]]) -> float:
    return sum(choice.time for choice in mix)


def _next_allowance(tried: Sequence[TriedMix[How]], gains: Array) -> float:
    """Move by what the last trial had to spare, further with each miss, and stay between a pass and a miss."""
    noises = [float(_noise(tried_mix.mix, gains).max()) for tried_mix in tried]
    passed = [noise for noise, tried_mix in zip(noises, tried, strict=True) if tried_mix.forecast.passes]
    missed = [noise for noise, tried_mix in zip(noises, tried, strict=True) if not tried_mix.forecast.passes]
    caution = _CLOSE_ENOUGH_DB / 2 * (1 if passed else len(missed))
    wanted = noises[-1] * 10 ** (max(tried[-1].forecast.spare_db - caution, -20) / 10)
    return float(np.sqrt(max(passed) * min(missed))) if passed and not max(passed) < wanted < min(missed) else wanted


def _noise(mix: Sequence[Choice[How]], gains: Array) -> Array:
    return np.asarray(np.array([choice.noise for choice in mix]) @ gains)


def cheapest_mix(options: Sequence[Sequence[Choice[How]]], gains: Array, allowed: float) -> list[Choice[How]]:
    """Take the step that removes most noise for its time until the noise is `allowed`, then undo what is spare.

    Each layer's options run from the fastest to float. `gains` says how much of its noise reaches each output.
    """
    mix = [choices[0] for choices in options]
    while (noise := _noise(mix, gains)).max() > allowed:
        gain, excess = gains[:, noise.argmax()], noise.max() - allowed
        moves = [
            (min(excess, gain[number] * (now.noise - choice.noise)) / (choice.time - now.time + 1e-9), number, choice)
            for number, now in enumerate(mix)
            for choice in options[number]
            if choice.noise < now.noise
        ]
        if not moves:
            return mix
        _, number, choice = max(moves, key=lambda move: move[0])
        mix[number] = choice
    for number in sorted(range(len(mix)), key=lambda number: options[number][0].time - mix[number].time):
        others = noise - gains[number] * mix[number].noise
        fitting = (choice for choice in options[number] if (others + gains[number] * choice.noise).max() <= allowed)
        mix[number] = next(fitting, mix[number])
        noise = others + gains[number] * mix[number].noise
    return mix
