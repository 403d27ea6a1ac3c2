"""Make valid inputs of any size from the samples: token ids stay in range, and masks and lengths stay consistent."""

import dataclasses
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from modelport.build.reference.texts import Wording, reworded
from modelport.runtime.core.draws import SEED
from modelport.runtime.core.signature import Signature, TensorSpec
from modelport.runtime.core.tensors import Array, Tensors, is_float

Padding: TypeAlias = Literal["none", "right", "left", "holes", "empty"]
Integers: TypeAlias = Literal["sampled", "same", "repeated", "sweep", "lowest", "negative"]
Missing: TypeAlias = Literal["nan", "inf", "-inf"]

_GAP_SHARE = 0.05
_MOST_INTEGER = 2**62  # Probes are worked out in int64.
_NOISE_PERIOD = 262_147  # Drawing more is slower than a model. It is a prime, so no axis repeats in step with it.


@dataclass(frozen=True)
class ProbeDesign:
    """Floats are the samples' times `scale`, plus `shift`, with the share `silent` of their length set to zero.

    With a `gap`, some of them are that instead: NaN or an infinity. With `bits`, integers are over two to that power.
    `only` confines the change of values to one input. `private` draws noise in place of the samples' content.
    `plain` leaves floats as the samples have them, which is quicker, and enough to ask whether the model takes a size.
    """

    sizes: Mapping[str, int]
    scale: float = 1.0
    shift: float = 0.0
    silent: float = 0.0
    sign: int = 0
    padding: Padding = "none"
    integers: Integers = "sampled"
    only: str | None = None
    private: bool = False
    seed: int = 0
    plain: bool = False
    gap: Missing | None = None
    wording: Wording = "sampled"
    bits: int = 0

    @property
    def is_ordinary(self) -> bool:
        """Whether its values are of the samples' level."""
        is_changed = self.scale != 1 or self.shift or self.silent or self.gap or self.bits
        return not is_changed and self.padding != "empty"


@dataclass(frozen=True)
class Role:
    """What an input means. A `length` or `index` refers to the dynamic `axis`; `keep` is a mask's value at data.

    A `factor` is a float that sizes grow with, such as a zoom. Integers lie in `low..high`;
    `pad` is the token that the samples pad with.
    """

    kind: Literal["float", "factor", "mask", "length", "index", "integer", "text", "seed"]
    axis: str | None = None
    keep: int = 1
    low: int = 0
    high: int = 0
    pad: int | None = None


def is_mask(name: str, arrays: Sequence[Array]) -> bool:
    if arrays[0].dtype == bool:
        return True
    if arrays[0].ndim == 0 or arrays[0].dtype.kind == "U" or not all(np.isin(array, (0, 1)).all() for array in arrays):
        return False
    return "mask" in name.lower() or all(array.size and array.flat[0] == 1 for array in arrays)


def infer_role(spec: TensorSpec, samples: Sequence[Tensors], signature: Signature) -> Role:
    arrays = [sample[spec.name] for sample in samples]
    if spec.name == SEED or spec.dtype == "str":
        return Role("seed" if spec.name == SEED else "text")
    if is_mask(spec.name, arrays):
        firsts = [float(array.flat[0]) for array in arrays if array.size]
        return Role("mask", keep=int(np.mean(firsts or [1]) >= 0.5))
    if is_float(arrays[0]):
        return Role("float")
    tops = [min(int(array.max(initial=0)), _MOST_INTEGER) for array in arrays]
    low = min(int(array.min(initial=top)) for array, top in zip(arrays, tops, strict=True))
    others = [axis for axis in signature.axes if axis not in spec.shape]
    sizes = {axis: [signature.sizes(sample)[axis] for sample in samples] for axis in others}
    fitting = [axis for axis in others if all(top <= size for top, size in zip(tops, sizes[axis], strict=True))]
    fitting.sort(key=lambda axis: sum(sizes[axis]))
    if len(spec.shape) <= 1:
        for axis in fitting:
            if (tops == sizes[axis] and max(tops) > 1) or "len" in spec.name.lower():
                return Role("length", axis, low=low, high=max(tops))
    for axis in fitting:
        if len(set(sizes[axis])) > 1 and all(top < size for top, size in zip(tops, sizes[axis], strict=True)):
            return Role("index", axis, low=low, high=max(tops))
    ends = [int(row[-1]) for a in arrays if a.ndim == 2 and a.shape[1] > 1 for row in a if row[-1] == row[-2]]
    return Role("integer", low=low, high=max(tops), pad=max(set(ends), key=ends.count) if ends else None)


def _hash(design: ProbeDesign) -> int:
    return zlib.crc32(repr(design).encode())


class Generator:
    def __init__(self, samples: Sequence[Tensors], signature: Signature) -> None:
        self._samples, self.signature = samples, signature
        self.roles = {spec.name: infer_role(spec, samples, signature) for spec in signature.inputs}

    def widen(self, name: str, low: int, high: int) -> None:
        self.roles[name] = dataclasses.replace(self.roles[name], low=low, high=high)

    def make(self, design: ProbeDesign) -> Tensors:
        inputs = {}
        for spec in self.signature.inputs:
            shape = tuple(design.sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape)
            random = np.random.default_rng([design.seed, zlib.crc32(spec.name.encode())])
            own = design
            if design.only not in (None, spec.name):
                own = ProbeDesign(design.sizes, private=design.private, plain=design.plain)
            inputs[spec.name] = np.asarray(self._make_one(spec, shape, own, random), spec.dtype, order="C")
        return inputs

    def _make_one(
        self, spec: TensorSpec, shape: tuple[int, ...], design: ProbeDesign, random: np.random.Generator
    ) -> Array:
        role = self.roles[spec.name]
        if role.kind == "seed":
            return np.array(1 + design.seed)
        if role.kind == "text":
            return reworded(self._resized(spec, shape, random), "unknown" if design.private else design.wording, random)
        if role.kind == "length":
            assert role.axis is not None
            return _lengths(int(np.prod(shape)), design.sizes[role.axis], design).reshape(shape)
        if role.kind == "mask":
            if len(shape) != 2 and design.padding == "none" and not design.private:
                return self._resized(spec, shape, random)
            return np.asarray(_kept(shape, design, random) == role.keep)
        if role.kind == "factor":  # Scaled as other floats are, it would fill the memory.
            values = self._resized(spec, shape, random)
            return values if design.is_ordinary else values * np.random.default_rng(_hash(design)).uniform(0.3, 2)
        if role.kind == "float":
            values = self._resized(spec, shape, random)
            return values if design.plain else _floats(values, spec, design, random)
        if design.bits:  # Odd, so that every one of them is lost to rounding.
            return np.asarray((design.sign or 1) * (random.integers(2**design.bits, 2 ** (design.bits + 1), shape) | 1))
        high = design.sizes[role.axis] - 1 if role.axis else role.high
        values = _integers(self._resized(spec, shape, random), min(role.low, high), high, design, random)
        if values.dtype.kind == "i" and np.dtype(spec.dtype).kind == "u" and design.integers == "negative":
            return np.asarray(np.iinfo(spec.dtype).max - (-1 - values).astype(spec.dtype))
        if role.kind == "index":
            return np.where(values > high, values % max(high + 1, 1), values)
        if design.padding not in ("none", "empty") and len(shape) == 2:
            return np.where(_kept(shape, design, random), values, role.low if role.pad is None else role.pad)
        return values

    def unsampled_signs(self) -> list[int]:
        """The signs that some float input has in no sample. Scaling the samples would never reach far on that side."""
        floats = [[each[name] for each in self._samples] for name, role in self.roles.items() if role.kind == "float"]
        return [
            sign
            for sign in (-1, 1)
            if not all(any((sign * array.real > 0).any() for array in arrays) for arrays in floats)
        ]

    def _resized(self, spec: TensorSpec, shape: tuple[int, ...], random: np.random.Generator) -> Array:
        """The samples' content, wrapped round to `shape`. Rows come from different samples."""
        arrays = [sample[spec.name] for sample in self._samples if sample[spec.name].size]
        if not arrays or 0 in shape:
            return np.zeros(shape, spec.dtype)
        start = int(random.integers(len(arrays)))
        if not shape:
            return arrays[start]
        arrays = arrays[start:] + arrays[:start] if isinstance(spec.shape[0], str) else [arrays[start]]
        blocks, rows = [], 0
        for array in arrays:
            blocks.append(_wrapped(array, (len(array), *shape[1:])))
            if (rows := rows + len(array)) >= shape[0]:
                break
        return np.ascontiguousarray(_wrapped(np.concatenate(blocks), shape))


def _wrapped(array: Array, shape: tuple[int, ...]) -> Array:
    """The array, cut or repeated along each axis."""
    cut = tuple(slice(size) for size in shape)
    repeats = [math.ceil(size / held) for size, held in zip(shape, array.shape, strict=True)]
    return np.tile(array[cut], repeats)[cut]


def _lengths(rows: int, size: int, design: ProbeDesign) -> Array:
    """One row is always full, as after real padding. The others are in no order, unless the padding is on the right."""
    if design.padding == "none":
        return np.full(rows, size)
    lengths = np.maximum(1, np.linspace(size, 1, rows).round().astype(np.int64))
    return lengths if design.padding == "right" else np.roll(lengths, 1)


def _kept(shape: tuple[int, ...], design: ProbeDesign, random: np.random.Generator) -> Array:
    if design.padding in ("none", "empty") or not shape:
        return np.full(shape, design.padding != "empty")
    lengths = _lengths(shape[0], shape[-1], design) if len(shape) > 1 and shape[0] > 1 else (shape[-1] + 1) // 2
    kept = np.arange(shape[-1]) < np.reshape(lengths, [-1] + [1] * (len(shape) - 1))
    if design.padding == "holes":
        kept = (random.random(shape) < 0.6) | (np.arange(shape[-1]) == 0)
    return np.broadcast_to(kept[..., ::-1] if design.padding == "left" else kept, shape)


def _noise(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    drawn = random.standard_normal(min(math.prod(shape), _NOISE_PERIOD), np.float32)
    return np.resize(drawn, shape)


def _floats(values: Array, spec: TensorSpec, design: ProbeDesign, random: np.random.Generator) -> Array:
    noise = _noise(values.shape, random)
    finite = values[np.isfinite(values)] if design.private or design.seed % 2 else np.empty(0)
    if design.private and finite.size:
        # Two digits of the mean and the spread say nothing of any one sample.
        mean, spread = (float(f"{float(abs(x)):.1e}") for x in (finite.mean(), finite.std()))
        drawn = np.sign(finite.real.mean()) * mean + spread * noise
        return np.asarray(np.abs(drawn) if finite.real.min() >= 0 else drawn)
    # Wrapping round repeats values, and exact ties are not what a model meets. Signs are kept.
    noise *= 0.05
    noise += 1
    values = values * noise
    if design.sign:
        values = design.sign * np.abs(values)
    if design.seed % 2 and finite.size and finite.real.min() < 0:
        values = values + finite.std() * _noise(values.shape, random)
    if (design.scale, design.shift) != (1, 0):
        with np.errstate(invalid="ignore"):
            values = np.where(np.isfinite(values), values * design.scale + design.shift, values)
    if design.silent and values.ndim:
        dynamic = [index for index, axis in enumerate(spec.shape) if isinstance(axis, str)]
        axis = dynamic[-1] if dynamic and dynamic[-1] else values.ndim - 1
        np.moveaxis(values, axis, 0)[: int(np.ceil(values.shape[axis] * design.silent))] = 0
    if design.gap and values.size:
        values = np.array(values)
        values.flat[random.integers(values.size, size=math.ceil(_GAP_SHARE * values.size))] = float(design.gap)
    return values + 0.0  # No negative zeros: silence as it is recorded has none.


def _integers(values: Array, low: int, high: int, design: ProbeDesign, random: np.random.Generator) -> Array:
    kind = design.integers
    if design.private:
        return np.asarray(random.integers(low, high + 1, values.shape))
    if kind in ("same", "lowest"):
        return np.full(values.shape, high if kind == "same" else low)
    if kind == "repeated":
        return np.asarray(random.choice(random.integers(low, high + 1, 3), values.shape))
    if kind == "sweep":
        first, last = min(high, _MOST_INTEGER), max(low, -_MOST_INTEGER)
        spread = np.linspace(first, last, min(values.size, high - low + 1)).round().astype(np.int64)
        return random.permutation(np.resize(spread, values.size)).reshape(values.shape)
    return np.asarray(-1 - values.astype(np.int64) % 2) if kind == "negative" else values
