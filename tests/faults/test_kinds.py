"""Each kind of fault that breaks a stock exporter, checked on later inputs that the product never sees."""

import pytest
from driving import assert_same_answers, export
from faults.kinds.fault import all_faults

import modelport

FAULTS = all_faults()
ONE_OF_EACH_KIND = list({name.partition(".")[0]: name for name in sorted(FAULTS)}.values())


def check(name, format, folder):
    fault = FAULTS[name]
    export(fault.model(), fault.samples(), folder / "out", to=format)
    assert_same_answers(modelport.load(folder / "out"), fault.model(), fault.checks())


@pytest.mark.parametrize("name", sorted(FAULTS))
def test_reaches_a_correct_onnx_artifact(name, tmp_path):
    check(name, "onnx", tmp_path)


@pytest.mark.parametrize("format", ["ts-trace", "openvino"])
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_other_formats_are_right_or_refused_with_a_cause(name, format, tmp_path):
    try:
        check(name, format, tmp_path)
    except modelport.VerificationError as error:
        (candidate,) = error.report.candidates
        assert candidate.status in ("rejected", "failed")
        assert candidate.reason in str(error)
        assert not (tmp_path / "out").exists()
