"""A fixed share of ONNX's own operator tests, through `export`. The benchmark of that name runs them all."""

import pytest

from tests.driving import benchmark

pytestmark = pytest.mark.slow

onnx_operators = benchmark("onnx_operators")
SHARE = 0.008
# What the share would leave out: sequences, optional inputs, text, and a graph with no input.
ALWAYS = ("test_sequence_insert_at_back", "test_identity_opt", "test_string_concat", "test_constant")


@pytest.mark.filterwarnings("ignore")
def test_each_that_onnx_runtime_passes_comes_out_right():
    every = onnx_operators.all_cases()
    chosen = [case for name, case in every.items() if name in ALWAYS or onnx_operators.in_share(name, SHARE)]
    passed = list(filter(onnx_operators.runtime_passes, chosen))
    assert len(passed) >= 12
    assert {case.name: problem for case in passed if (problem := onnx_operators.through_export(case))} == {}
