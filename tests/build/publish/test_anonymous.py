"""The page in a bundle names no sample."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from modelport.build.core.fidelity import SampleFidelity
from modelport.build.publish.anonymous import sample_names, sample_texts, without_samples
from modelport.build.reference.store import Kept
from modelport.build.report.html import render_html
from modelport.runtime.core.signature import Signature, TensorSpec
from modelport.runtime.core.tensors import Case, write_case
from tests.build.report.stub_report import REPORT


@pytest.fixture
def anonymous(tmp_path):
    (folder := tmp_path / "secret set").mkdir()
    (folder / "secret unkept.wav").write_text("audio")
    write_case(tmp_path / "case.npz", Case({"text": np.array(["secret", "onnx", "my secret diagnosis\nis this"])}))
    names = ("secret dir/secret-1.npy", "secret.csv:12", "chunk 3 of secret's.wav", "sample 7")
    entry = SimpleNamespace(
        samples=[Kept(name, tmp_path / "case.npz", {}) for name in names],
        signature=Signature((TensorSpec("text", "str", (3,)),)),
    )
    reference = SimpleNamespace(entries=[entry], runs=())
    return lambda report: without_samples(report, sample_names(reference, folder), sample_texts(reference))


@pytest.mark.parametrize(
    "quoted",
    [
        "x[1, 64] from secret dir/secret-1.npy",
        "/data/secret dir/secret-1.npy",
        "secret.csv:40",
        "chunk 9 of secret's.wav",
        "secret unkept.wav (31.0 s)",
        "KeyError: 'secret'",
        "cannot parse my secret diagnosis",
        "cannot open secret dir/sec…",
    ],
)
def test_no_reason_warning_or_worst_sample_quotes_one(anonymous, quoted):
    first, *others = REPORT.candidates
    fidelity = replace(first.fidelity[0], worst=(SampleFidelity(quoted, 20.0),))
    first = replace(first, precision="int8", reason=f"wrong at {quoted}", fidelity=(fidelity,))
    report = replace(REPORT, candidates=(first, *others), warnings=(f"only the start of {quoted}",))
    assert render_html(report).count("secret") >= 3
    page = render_html(anonymous(report))
    assert "secret" not in page
    assert "a sample" in page


def test_the_rest_of_the_report_stays_as_it_is(anonymous):
    report = replace(REPORT, warnings=("wrong at sample 7",))
    assert anonymous(report) == report
