"""Verify a model's parts chained: the whole source model runs with artifacts in their place."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from modelport.core.errors import first_line
from modelport.core.gate import Gate
from modelport.core.tensors import Tensors, read_case
from modelport.core.tolerance import compare_exactly, compare_form, largest_value
from modelport.fidelity.tally import Fidelity
from modelport.fidelity.yardstick import yardsticks_of
from modelport.reference.probes import Probe
from modelport.verify.gates import Comparison, Mismatch


def check_chain(run: Callable[[Tensors], Tensors], probes: Sequence[Probe], gate: Gate, exact: bool) -> Comparison:
    mismatches: list[Mismatch] = []
    fidelity = Fidelity(gate, yardsticks_of([probe.path for probe in probes], gate))
    for probe in probes:
        case = read_case(probe.path)
        try:
            outputs = run(case.inputs)
        except Exception as error:
            return Comparison((Mismatch(probe, f"it raises at {probe.label}: {first_line(error, 200)}", raised=True),))
        for name, expected in case.outputs.items():
            if name not in outputs:
                return Comparison((Mismatch(probe, f'output "{name}" is missing at {probe.label}'),))
            got = outputs[name]
            if difference := compare_exactly(expected, got, gate) if exact else compare_form(expected, got):
                text = f'output "{name}" is wrong at {probe.label} ({difference.text})'
                mismatches.append(Mismatch(probe, text, name, difference.error, largest_value(expected)))
                if difference.error is None:
                    return Comparison((mismatches[-1],))
        fidelity.add(case, outputs, probe.label)
    return Comparison(tuple(mismatches), fidelity.outputs(), fidelity.shortfalls())
