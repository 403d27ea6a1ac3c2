"""Each kind of fault that breaks a stock exporter, checked on later inputs that the product never sees."""

import pytest

import modelport
from tests.backends.torch.faults.kinds.fault import all_faults
from tests.driving import assert_same_answers, export
from tests.tiers import slow

FAULTS = all_faults()
ONE_OF_EACH_KIND = list({name.partition(".")[0]: name for name in sorted(FAULTS)}.values())
THROUGH_A_WORKER = sorted(FAULTS)[::10]
# All that a format may refuse. Take a name out when its format learns to export it.
REFUSED = {
    "ts-trace": {"expert_routing.UsedExperts", "size_threshold.StretchedPositions"},
    "openvino": set(),
}


def check(name, format, folder, export=export):
    fault = FAULTS[name]
    report = export(fault.model(), fault.samples(), folder / "out", to=format, budget=1)
    assert_same_answers(modelport.load(folder / "out"), fault.model(), fault.checks())
    return report


@pytest.mark.parametrize("name", [name if name in ONE_OF_EACH_KIND else slow(name) for name in sorted(FAULTS)])
def test_reaches_a_correct_onnx_artifact(name, tmp_path):
    check(name, "onnx", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", THROUGH_A_WORKER)
def test_reaches_a_correct_onnx_artifact_through_a_worker(name, tmp_path):
    report = check(name, "onnx", tmp_path, modelport.export)
    assert not [warning for warning in report.warnings if "exported in this process" in warning]


@pytest.mark.slow
@pytest.mark.parametrize("format", REFUSED)
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_other_formats_are_right_or_refused_with_a_cause(name, format, tmp_path):
    try:
        check(name, format, tmp_path)
    except modelport.VerificationError as error:
        assert name in REFUSED[format], error
        (candidate,) = error.report.candidates
        assert candidate.status in ("rejected", "failed")
        assert candidate.reason in str(error)
        assert not (tmp_path / "out").exists()
