"""Work out which axes are dynamic, and which of them move together."""

import itertools
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from modelport.build.reference.generate import Generator, ProbeDesign, is_mask
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.core.tensors import Tensors, dtype_name

Place: TypeAlias = tuple[str, int]
Shapes: TypeAlias = dict[str, tuple[int, ...]]
Accepts: TypeAlias = Callable[[Tensors], bool]


@dataclass(frozen=True)
class Overrides:
    dynamic: dict[Place, Axis]
    static: frozenset[Place]
    labels: dict[Place, str]

    def applied_to(self, shapes: Shapes, usual: Shapes) -> Shapes:
        """`shapes`, with the `usual` size along each axis that the user has decided on, or that moves with one."""
        decided = {(shapes[name][index], usual[name][index]) for name, index in (*self.static, *self.dynamic)}
        return {
            name: tuple(pair[pair in decided] for pair in zip(shape, usual[name], strict=True))
            for name, shape in shapes.items()
        }


def parse_overrides(dynamic: Sequence[str], static: Sequence[str], example: Tensors) -> Overrides:
    """`NAME:AXIS[=MIN..MAX][@LABEL]` for each dynamic axis; `NAME:AXIS`, `NAME` or `all` for each static one."""

    def place(flag: str, text: str, name: str, index: str) -> Place:
        if name not in example:
            raise InputError(f'{flag} {text}: there is no input "{name}". The inputs are {", ".join(example)}.')
        rank = example[name].ndim
        if not -rank <= int(index) < rank:
            raise InputError(f'{flag} {text}: "{name}" has {rank} axes, counted from 0.')
        return name, int(index) % rank

    bounds, labels = {}, dict[Place, str]()
    for text in dynamic:
        if not (match := re.fullmatch(r"(.+):(-?\d+)(?:=(\d*)\.\.(\d*))?(?:@([A-Za-z_]\w*))?", text)):
            raise InputError(f"--dynamic {text}: write NAME:AXIS or NAME:AXIS=MIN..MAX, as in audio:1=400..160000.")
        axis = Axis(int(match[3] or 1), int(match[4]) if match[4] else None)
        if axis.max is not None and axis.max < axis.min:
            raise InputError(f"--dynamic {text}: MIN is above MAX. Swap them.")
        bounds[where := place("--dynamic", text, match[1], match[2])] = axis
        labels |= {where: match[5]} if match[5] else {}
    fixed = set()
    for text in static:
        if match := re.fullmatch(r"(.+):(-?\d+)", text):
            fixed.add(place("--static", text, match[1], match[2]))
        elif text in example or text == "all":
            names = [text] if text in example else list(example)
            fixed |= {(name, index) for name in names for index in range(example[name].ndim)} - set(bounds)
        else:
            raise InputError(f"--static {text}: write NAME:AXIS, NAME or all. The inputs are {', '.join(example)}.")
    if both := fixed & set(bounds):
        raise InputError("{}:{} is named by both --dynamic and --static. Keep one.".format(*min(both)))
    return Overrides(bounds, frozenset(fixed), labels)


def infer_signature(
    shapes: Sequence[Shapes],
    samples: Sequence[Tensors],
    accepts: Accepts,
    overrides: Overrides,
    likely: Container[Place] = (),
) -> Signature:
    """`shapes` are every sample's; `samples` are a few of them, smallest first, to build other inputs from.

    The first axes, and the `likely` ones, are dynamic if the source takes other sizes there.
    """
    by_sizes: dict[tuple[int, ...], list[Place]] = {}
    for name, shape in shapes[0].items():
        for index in range(len(shape)):
            by_sizes.setdefault(tuple(each[name][index] for each in shapes), []).append((name, index))
    ask = _Questions(samples, accepts)
    groups: list[list[Place]] = []
    for sizes, places in by_sizes.items():
        if len(set(sizes)) > 1:
            if fixed := overrides.static & set(places):
                _check_constant(min(fixed), sizes)
            groups.append(places)
    for sizes, places in by_sizes.items():
        if len(set(sizes)) == 1:
            free = [place for place in places if place not in overrides.static]
            for place in free:
                wanted = place in overrides.dynamic
                if (wanted or place[1] == 0 or place in likely) and not any(place in group for group in groups):
                    left = [other for other in free if not any(other in group for group in groups)]
                    group = ask.moving_with(place, left, groups, wanted)
                    groups += [group] if group else []
    for group in list(groups):
        groups.remove(group)
        groups += ask.split(group, groups)
    return _name_axes(samples[0], groups, overrides, shapes)


def narrow_signature(
    declared: Signature, overrides: Overrides, shapes: Sequence[Shapes], samples: Sequence[Tensors], accepts: Accepts
) -> Signature:
    """The signature that a model file states, with the user's overrides. Its dynamic axes need no inferring."""
    groups: dict[str, list[Place]] = {}
    for spec in declared.inputs:
        for index, axis in enumerate(spec.shape):
            if isinstance(axis, str):
                groups.setdefault(axis, []).append((spec.name, index))
            elif (spec.name, index) in overrides.dynamic:
                raise InputError(f"--dynamic {spec.name}:{index}: the model file fixes that axis at {axis}. Drop it.")
    for axis, group in list(groups.items()):
        if fixed := overrides.static & set(group):
            _check_constant(min(fixed), [each[group[0][0]][group[0][1]] for each in shapes])
            del groups[axis]
    ask, bounds = _Questions(samples, accepts), dict(declared.axes)
    # A file may give one name, such as "?", to axes that have nothing to do with each other.
    for axis, group in list(groups.items()):
        by_sizes: dict[tuple[int, ...], list[Place]] = {}
        for name, index in group:
            by_sizes.setdefault(tuple(each[name][index] for each in shapes), []).append((name, index))
        apart, others = list(by_sizes.values()), [each for each in groups.values() if each is not group]
        parts = [part for each in apart for part in ask.split(each, [*others, *(a for a in apart if a is not each)])]
        groups[axis] = next(part for part in parts if group[0] in part)
        for part in (each for each in parts if group[0] not in each):
            own = re.sub(r"\W", "_", "{}_{}".format(*part[0]))
            groups[own], bounds[own] = part, bounds[axis]
    # And it often gives each input's axes names of their own, though the graph needs them equal.
    alike: dict[tuple[int, ...], list[str]] = {}
    for axis, ((name, index), *_) in groups.items():
        alike.setdefault((index, *(each[name][index] for each in shapes)), []).append(axis)
    for names in alike.values():
        if len(names) > 1:
            named = {axis: groups.pop(axis) for axis in names}
            parts = ask.split([place for group in named.values() for place in group], list(groups.values()))
            for group in named.values():
                head = next(other for other in names if any({group[0], named[other][0]} <= set(p) for p in parts))
                groups.setdefault(head, []).extend(group)
    axes = {axis: _bounds(group, overrides, shapes, bounds[axis]) for axis, group in groups.items()}
    return _signature(samples[0], groups, axes)


def _check_constant(place: Place, sizes: Sequence[int]) -> None:
    if len(set(sizes)) > 1:
        raise InputError(
            f"--static {place[0]}:{place[1]}: that axis runs from {min(sizes)} to {max(sizes)} in the samples. "
            "Pad or crop them to one size."
        )


def _bounds(group: list[Place], overrides: Overrides, shapes: Sequence[Shapes], default: Axis) -> Axis:
    for name, index in group:
        if axis := overrides.dynamic.get((name, index)):
            if outside := [each[name][index] for each in shapes if not axis.allows(each[name][index])]:
                raise InputError(f"--dynamic {name}:{index}={axis}: a sample has size {outside[0]}. Widen the range.")
            return axis
    return default


class _Questions:
    """Asks the source model whether it takes other sizes."""

    def __init__(self, samples: Sequence[Tensors], accepts: Accepts) -> None:
        self._samples, self._accepts = samples, accepts
        self._masks = {name for name in samples[0] if is_mask(name, [sample[name] for sample in samples])}

    def _size(self, group: list[Place]) -> int:
        name, index = group[0]
        return int(self._samples[0][name].shape[index])

    def _takes(self, resized: list[tuple[list[Place], int]], others: list[list[Place]], padded: bool = False) -> bool:
        sized = [*resized, *((group, self._size(group)) for group in others)]
        signature = _signature(self._samples[0], {f"a{n}": group for n, (group, _) in enumerate(sized)})
        sizes = {f"a{n}": size for n, (_, size) in enumerate(sized)}
        design = ProbeDesign(sizes, padding="right" if padded else "none", plain=True)
        return self._accepts(Generator(self._samples, signature).make(design))

    def moving_with(self, place: Place, equal: list[Place], groups: list[list[Place]], wanted: bool) -> list[Place]:
        """The axes, all constant and equal in the samples, that must grow with `place`. Empty if it cannot grow."""
        alike = [other for other in equal if other[1] == place[1]]
        # A recurrent state has its batch on axis 1, and may have its layers, as few as the batch, on axis 0.
        rest = [other for other in equal if other != place and other[0] != place[0]][:8]
        subsets = (list(each) for count in range(len(rest) + 1) for each in itertools.combinations(rest, count))
        size = self._size([place])
        for group in [alike, *([place, *subset] for subset in itertools.islice(subsets, 64))]:
            if any(self._takes([(group, larger)], groups) for larger in dict.fromkeys((size + 1, 2 * size))):
                return group
        if wanted and self._takes([(equal, size + 1)], groups):
            return equal
        if wanted:
            raise InputError("--dynamic {}:{}: the model refuses other sizes of that axis. Drop it.".format(*place))
        return []

    def split(self, group: list[Place], others: list[list[Place]]) -> list[list[Place]]:
        """Part axes that the source accepts at different sizes, either way round. A mask stays with its data."""
        size = max(self._size(group), 2)  # At 1, an axis would be accepted by broadcasting.
        larger = size + 1 if len(group) < 2 or self._takes([(group, size + 1)], others) else 2 * size
        for count in range(1, min(len(group) // 2, 2) + 1):
            for chosen in itertools.islice(itertools.combinations(group, count), 15):
                part, rest = list(chosen), [place for place in group if place not in chosen]
                if any(all(name in self._masks for name, _ in side) for side in (part, rest)):
                    continue
                # A model may drop a mask that hides nothing, and with it the tie between the axes that it covers.
                padded = any(name in self._masks for name, _ in group)
                pairs = ((larger, size), (size, larger))
                if all(self._takes([(part, a), (rest, b)], others, padded) for a, b in pairs):
                    return [*self.split(part, [*others, rest]), *self.split(rest, [*others, part])]
        return [group]


def _signature(example: Tensors, groups: dict[str, list[Place]], axes: dict[str, Axis] | None = None) -> Signature:
    names = {place: axis for axis, group in groups.items() for place in group}
    specs = [
        TensorSpec(name, dtype_name(array), tuple(names.get((name, i), size) for i, size in enumerate(array.shape)))
        for name, array in example.items()
    ]
    return Signature(tuple(specs), (), axes or {axis: Axis() for axis in groups})


def _name_axes(
    example: Tensors, groups: list[list[Place]], overrides: Overrides, shapes: Sequence[Shapes]
) -> Signature:
    order = list(example)
    named: dict[str, list[Place]] = {}
    axes = {}
    for group in sorted(groups, key=lambda group: min((order.index(name), index) for name, index in group)):
        name, index = min(group, key=lambda place: (order.index(place[0]), place[1]))
        axis = "batch" if index == 0 and "batch" not in named else re.sub(r"\W", "_", f"{name}_{index}")
        axis = next((overrides.labels[place] for place in group if place in overrides.labels), axis)
        group = named.get(axis, []) + group  # Axes that the user gave one label move together.
        least = min(1, *(each[name][index] for each in shapes))
        named[axis], axes[axis] = group, _bounds(group, overrides, shapes, Axis(least))
    return _signature(example, named, axes)
