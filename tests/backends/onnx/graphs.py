"""Small graphs, written in ONNX's text form, and the means to put them through a pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx

from modelport.backends.onnx.sessions import open_call
from modelport.build.core.job import Built, Job
from modelport.build.verify.tally import Fidelity
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Case, Tensors, write_case


def noise(*shape: int, seed: int = 0, scale: float = 1.0) -> Array:
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(np.float32)


class Graph:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.built = Built()

    @classmethod
    def parse(cls, folder: Path, text: str, opset: int = 18, **weights: Any) -> Graph:
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> graph {text}')
        for name, weight in weights.items():
            array = np.float32(weight) if isinstance(weight, float) else np.asarray(weight)
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        onnx.save(model, folder / "source.onnx")
        return cls(folder / "source.onnx")

    @property
    def proto(self) -> onnx.ModelProto:
        return onnx.load(self.path)

    @property
    def operators(self) -> Counter[str]:
        return Counter(node.op_type for node in self.proto.graph.node)

    def __call__(self, **inputs: Array) -> Sequence[Array]:
        return open_call(self.path, threads=1)(inputs)

    def case(self, inputs: Tensors) -> Case:
        return Case(inputs, dict(zip((output.name for output in self.proto.graph.output), self(**inputs), strict=True)))

    def job(self, name: str, samples: Sequence[Tensors] = (), **fields: Any) -> Job:
        """The first half of `samples` is for calibration, and the rest for the search."""
        paths = tuple(self.path.with_name(f"case{number}.npz") for number in range(len(samples)))
        for path, inputs in zip(paths, samples, strict=True):
            write_case(path, self.case(inputs))
        half = len(paths) // 2
        fields = {"signature": Signature(()), "calibration": paths[:half], "search": paths[half:]} | fields
        return Job("forward", target=self.path.with_name(name), **{"parent": self.path} | fields)

    def through(self, step: ModuleType, samples: Sequence[Tensors] = (), *more: Any, **fields: Any) -> Graph:
        """The pass's result; the graph itself if it declined."""
        job = self.job(f"{self.path.stem}-{step.__name__.rpartition('.')[2]}.onnx", samples, **fields)
        built = step.run(job, *more)
        assert job.target.exists() != bool(built.declined)
        result = Graph(self.path if built.declined else job.target)
        result.built = built
        onnx.checker.check_model(result.path)
        return result


def assert_same(before: Graph, after: Graph, **inputs: Array) -> None:
    for want, got in zip(before(**inputs), after(**inputs), strict=True):
        assert_close(got, want)


def assert_close(got: Array, want: Array) -> None:
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5 * np.abs(np.nan_to_num(want)).max(initial=0))


def snr_db(before: Graph, after: Any, samples: Sequence[Tensors]) -> float:
    fidelity = Fidelity(Gate())
    for case in map(before.case, samples):
        fidelity.add(case, dict(zip(case.outputs, after(**case.inputs), strict=True)))
    return fidelity.snr_db()
