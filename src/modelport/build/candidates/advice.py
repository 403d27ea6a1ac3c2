"""What to tell the user to do about a wrong artifact. A fix is given only where the checks point to it."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from modelport.build.reference.probes import Probe
from modelport.build.verify.gates import Mismatch
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import read_case


def advise(
    misses: Mapping[Probe, Mismatch],
    checks: Sequence[Probe],
    signature: Signature,
    at_frozen_line: str,
    unfrozen_format: Callable[[], str | None],
) -> Iterator[str]:
    """`misses` are all of them. `at_frozen_line` is what to change there, if the export froze a value."""
    kinds = {probe.kind for probe in misses}
    if at_frozen_line:
        yield f"{at_frozen_line}."
    elif kinds == {"gap"}:
        yield (
            "It is right on every finite input. ONNX's operators treat NaNs and infinities in ways of their own, so "
            "replace them first thing in the model, as with nan_to_num."
        )
        return
    elif kinds and kinds <= {"value", "gap"}:
        yield (
            "It is right on the samples and at every size, and wrong only on other values. Look there for a decision "
            "on a value, or a result that overflows, underflows or is rounded to a whole number."
        )
    if flag := _narrowing(misses, checks, signature):
        yield f"It passes every check within {flag}. Add that flag, if those sizes are enough."
    if misses and (format := unfrozen_format()):
        yield f"The model compiles with --to {format}, which keeps its code as it is."


def _narrowing(misses: Mapping[Probe, Mismatch], checks: Sequence[Probe], signature: Signature) -> str | None:
    """The range of one axis that holds all the samples and no miss. Of several, the one with the most checks in it."""
    sizes = {probe: signature.sizes(read_case(probe.path).inputs) for probe in checks}
    valued, flags = [probe for probe in checks if probe.kind == "value"], dict[str, int]()
    for axis in signature.axes if misses else ():
        sampled = [sizes[probe][axis] for probe in checks if probe.kind == "sample"]
        missed = {sizes[probe][axis] for probe in misses}
        if not sampled or any(min(sampled) <= size <= max(sampled) for size in missed):
            continue
        below = max((size for size in missed if size < min(sampled)), default=-1)
        above = min((size for size in missed if size > max(sampled)), default=None)
        passed = [each[axis] for each in sizes.values() if below < each[axis] and (above is None or each[axis] < above)]
        if valued and not any(sizes[probe][axis] in passed for probe in valued):
            continue  # The range would only shut out the probes of other values.
        place = next(f"{spec.name}:{spec.shape.index(axis)}" for spec in signature.inputs if axis in spec.shape)
        bounds = f"{min(passed)}..{'' if above is None else max(passed)}"
        flags[f"--static {place}" if min(passed) == max(passed) else f"--dynamic {place}={bounds}"] = len(passed)
    return max(flags, key=flags.__getitem__, default=None)
