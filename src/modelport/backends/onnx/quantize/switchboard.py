"""Measure each layer's harm in one session, by switching layers between int8 and float at run time."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import FLOAT, Writer, clean, opset
from modelport.backends.onnx.sessions import open_model
from modelport.build.core.job import Job
from modelport.build.quantize.by_divergence import WithOnly
from modelport.build.quantize.cases import Quota, scratch
from modelport.build.quantize.sensitivity import measure_harm
from modelport.runtime.core.tensors import Array

Side: TypeAlias = Callable[[Writer], Sequence[ir.Value]]


class Switchboard:
    """Puts a run-time switch on each layer of `model`, so that one session serves every measurement."""

    def __init__(self, model: ir.Model, count: int) -> None:
        self._model, self._count = model, count
        self._switches = ir.val("modelport.switches", ir.DataType.BOOL, [count])
        model.graph.inputs.append(self._switches)

    def switch(self, number: int, anchor: ir.Node, quantized: Side, in_float: Side) -> Sequence[ir.Value]:
        """The results of one branch or the other, computed just before `anchor`."""
        branches = {}
        for name, branch in (("then_branch", quantized), ("else_branch", in_float)):
            end = ir.node("Identity", [self._switches])
            branches[name] = graph = ir.Graph([], [], nodes=[end], name=name)
            graph.meta["opset"] = opset(anchor)
            graph.outputs.extend(branch(Writer(end)))
            graph.remove(end, safe=True)
            for output in graph.outputs:
                output.dtype = FLOAT
        write = Writer(anchor)
        return write.several(len(graph.outputs), "If", write("Gather", self._switches, np.int64(number)), **branches)

    def open(self, folder: Path, threads: int) -> WithOnly:
        clean(self._model)
        call = open_model(self._model, folder, threads)
        return lambda chosen, inputs: call(inputs | {str(self._switches.name): np.isin(np.arange(self._count), chosen)})

    def measure(self, job: Job, cases: Sequence[Path], quota: Quota) -> Array:
        with scratch(job) as folder:
            with_only = self.open(folder, job.threads)
            return measure_harm(lambda chosen: functools.partial(with_only, chosen), self._count, job, cases, quota)
