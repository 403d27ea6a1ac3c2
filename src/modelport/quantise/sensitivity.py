"""How much each layer's quantisation harms the outputs, measured within a time limit."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import FLOAT, Writer, clean, opset
from modelport.core.job import Job
from modelport.core.tensors import Array, Case, Tensors, read_case
from modelport.quantise.cases import Call, Clock, judging_cases, open_model, scratch
from modelport.quantise.forecast import noise_shares

Branch: TypeAlias = Callable[[Writer], Sequence[ir.Value]]


class Switchboard:
    """Puts a run-time switch on each layer of `model`, so that one session serves every measurement."""

    def __init__(self, model: ir.Model, count: int) -> None:
        self._model, self._count = model, count
        self._switches = ir.val("modelport.switches", ir.DataType.BOOL, [count])
        model.graph.inputs.append(self._switches)

    def switch(self, number: int, anchor: ir.Node, quantised: Branch, in_float: Branch) -> Sequence[ir.Value]:
        """The results of one branch or the other, computed just before `anchor`."""
        branches = {}
        for name, branch in (("then_branch", quantised), ("else_branch", in_float)):
            end = ir.node("Identity", [self._switches])
            branches[name] = graph = ir.Graph([], [], nodes=[end], name=name)
            graph.meta["opset"] = opset(anchor)
            graph.outputs.extend(branch(Writer(end)))
            graph.remove(end, safe=True)
            for output in graph.outputs:
                output.dtype = FLOAT
        write = Writer(anchor)
        return write.several(len(graph.outputs), "If", write("Gather", self._switches, np.int64(number)), **branches)

    def measure(self, job: Job, clock: Clock) -> Array:
        clean(self._model)
        with scratch(job) as folder:
            call = open_model(self._model, folder, job.threads)

            def with_only(chosen: Sequence[int], inputs: Tensors) -> Sequence[Array]:
                return call(inputs | {str(self._switches.name): np.isin(np.arange(self._count), chosen)})

            return measure_harm(
                lambda chosen: functools.partial(with_only, chosen), self._count, judging_cases(job), clock
            )


def measure_harm(with_only: Callable[[Sequence[int]], Call], count: int, paths: Sequence[Path], clock: Clock) -> Array:
    """[layers, outputs]: noise over signal with only that layer quantised. `with_only` gives such a model.

    As many cases are used as there is time for. If one is too many, neighbouring layers are measured together.
    """
    in_float = with_only([])
    cases: list[Case] = []
    budget, spent = clock.left, 0.0
    for path in sorted(paths, key=lambda path: path.stat().st_size) if len(paths) < 8 else paths:
        case, started = read_case(path), time.monotonic()
        outputs = in_float(case.inputs)
        took = time.monotonic() - started
        if cases and (spent + took) * (count + 1) > budget:
            break
        cases.append(Case(case.inputs, {str(number): array for number, array in enumerate(outputs)}))
        spent += took
    harm = np.zeros((count, len(cases[0].outputs)))
    start = 0
    while start < count:
        size = math.ceil((count - start) * spent / max(clock.left, spent, 1e-6))
        group, started = range(start, min(count, start + max(1, size))), time.monotonic()
        harm[group] = noise_shares(with_only(group), cases) / len(group)
        start, spent = group.stop, time.monotonic() - started
    return harm
