"""When a job's bundle is reused. The build is a stub, whose worker only imports the model file."""

import dataclasses
import pkgutil

import pytest

from modelport.batch import job, run
from modelport.batch.jobs import read_jobs
from modelport.build import api
from modelport.runtime.rpc.worker import Worker
from tests.build.report.stub_report import REPORT
from tests.runtime.bundle.stub_bundle import fill


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "model.py").write_text("open('best.pt').close()")
    (tmp_path / "best.pt").write_text("1")
    (tmp_path / "jobs.yaml").write_text("jobs: [{source: model.py, output: out, to: onnx}]")
    return tmp_path


def batch(project, worker="source"):
    def build(source, samples, bundle, *_):
        with Worker(worker) as started:
            started.call(pkgutil.resolve_name, "model:__name__")
        bundle.mkdir()
        (bundle / "report.html").write_text("axis tokens was narrowed; cut a sample")
        fill(bundle)
        return dataclasses.replace(REPORT, warnings=(*REPORT.warnings, "cut confidential.wav"))

    jobs = read_jobs(project / "jobs.yaml")
    results = [job.pending(each) for each in jobs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "build", build)
        run.run_here(run.triage(jobs, False, results), results, print)
    assert results[0].error is None
    return results[0]


def test_a_bundle_is_reused_until_a_file_that_was_opened_changes(project):
    first, second = batch(project), batch(project)
    assert (first.reused, second.reused) == (False, True)
    assert first.warnings[1] == "cut confidential.wav"
    assert second.warnings[0] == first.warnings[0]
    assert "confidential" not in (project / "out/job.json").read_text()
    (project / "best.pt").write_text("2")
    assert not batch(project).reused


def test_a_model_file_is_built_again_where_what_it_read_is_not_known(project):
    assert [batch(project, worker="unfollowed").reused for _ in range(2)] == [False, False]
