"""ONNX Runtime has no complex tensors, so a graph has real ones in their place, with a last axis of two."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from modelport.runtime.core.signature import Signature, TensorSpec
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.runner import Runner

_PARTS = {"complex64": "float32", "complex128": "float64"}


def with_real_pairs(signature: Signature) -> Signature:
    def paired(spec: TensorSpec) -> TensorSpec:
        return (
            dataclasses.replace(spec, dtype=_PARTS[spec.dtype], shape=(*spec.shape, 2))
            if spec.dtype in _PARTS
            else spec
        )

    inputs, outputs = (tuple(map(paired, specs)) for specs in (signature.inputs, signature.outputs))
    return dataclasses.replace(signature, inputs=inputs, outputs=outputs)


def as_pairs(inputs: Tensors) -> Tensors:
    return {
        name: np.stack((array.real, array.imag), -1) if array.dtype.kind == "c" else array
        for name, array in inputs.items()
    }


def with_complex_arrays(run: Runner, signature: Signature) -> Runner:
    if with_real_pairs(signature) == signature:
        return run

    def run_paired(inputs: Tensors) -> Sequence[Array]:
        results = zip(signature.outputs, run(as_pairs(inputs)), strict=False)
        return [
            np.ascontiguousarray(array).view(spec.dtype)[..., 0] if spec.dtype in _PARTS else array
            for spec, array in results
        ]

    return run_paired
