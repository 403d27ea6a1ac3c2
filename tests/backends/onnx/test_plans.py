"""Which ONNX candidates are planned, and what is expected of them, as the search learns more."""

from types import SimpleNamespace

import pytest

from modelport.backends.onnx.backend import BACKEND
from modelport.backends.onnx.plans import OnnxPlanner
from modelport.build.candidates.proposals import fewer_threads
from modelport.build.core.request import Request

KERNELS = "onnx-int8-kernels"


def planned(shares, statuses=None, drafts=None, is_convolutional=False, int8_share=1.0):
    known = SimpleNamespace(
        request=Request(True, 2),
        cpu=SimpleNamespace(saturates_int8=True),
        elsewhere=None,
        is_convolutional=is_convolutional,
        is_language_model=False,
        has_kv_cache=False,
        status=(statuses or {}).get,
        measure=lambda name: {"onnx-fp32": 1.0, KERNELS: 0.4}.get(name, 0.0),
        draft_measure=lambda name: (drafts or {}).get(name, 0.0),
        draft_snr_db=lambda name: None,
        int8_share=lambda name: int8_share,
        operator_shares=lambda name: shares,
    )
    return {plan.name: plan for plan in OnnxPlanner(BACKEND, known).search_plans()}


@pytest.mark.parametrize("is_convolutional", [False, True])
def test_the_stock_recipe_is_ruled_out_only_by_the_profile(is_convolutional):
    def best_case(shares, **more):
        return planned(shares, is_convolutional=is_convolutional, **more)["onnx-int8-stock"].best_case

    assert best_case({"Conv": 0.9, "Gemm": 0.1}) == pytest.approx(0.925)
    assert best_case({}) == 0
    # The draft leaves an LSTM in float, and so says nothing of it.
    assert best_case({"LSTM": 1.0}, drafts={"onnx-int8": 1.0}) == pytest.approx(0.25)
    assert best_case({"MatMul": 1.0}, drafts={"onnx-int8": 0.6}) == pytest.approx(0.6)


def test_each_rejection_of_the_kernels_brings_a_quieter_mix():
    statuses, found = {}, []
    for name in (KERNELS, f"{KERNELS}-careful", f"{KERNELS}-wide"):
        plans = planned({}, statuses)
        assert [each for each in plans if each.startswith(KERNELS)][-1] == name
        found.append(plans[name].endings[0][0].options.keys())
        statuses[name] = "rejected"
    assert found == [set(), {"quieter_db"}, {"without_int8"}]


def test_another_quantizer_is_expected_to_keep_in_float_what_the_kernels_had_to_widen():
    def best_case(share):
        drafts = {"onnx-int8-static": 0.2}
        return planned({}, drafts=drafts, is_convolutional=True, int8_share=share)["onnx-int8-static"].best_case

    assert [best_case(share) for share in (1, 0.5, 0)] == pytest.approx([0.32, 0.8, 1.0])


def test_the_kernels_are_drafted_unless_products_take_most_of_the_time():
    assert planned({"Conv": 0.9, "Gemm": 0.1})[KERNELS].has_draft
    assert not planned({"MatMul": 0.7, "Softmax": 0.3})[KERNELS].has_draft


def test_the_ladder_of_thread_counts_halves_down_to_one():
    assert [fewer_threads(count) for count in (1, 2, 6, 64)] == [[], [1], [3, 1], [32, 16, 8, 4, 2, 1]]
