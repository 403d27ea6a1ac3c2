import itertools
import math
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from modelport.build.core.fidelity import OutputFidelity
from modelport.build.core.report import Branch, Candidate, SourceInfo
from modelport.build.report import plot
from modelport.build.report.html import render_html
from tests.build.report.stub_report import REPORT, crowd, entry, timed


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(render_html(report).encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_the_page_has_every_section_and_fetches_nothing():
    page = Page(REPORT)
    for expected in (
        *(candidate.reason or candidate.name for candidate in REPORT.candidates),
        "outputs = model(input_ids=..., attention_mask=...)",
        "[batch, tokens]",
        "if x.max() > 1:",
        "max error",
        "DynamicQuantizeMatMul9.10064.4%",
        "5 others",
        "modelport verify out",
    ):
        assert expected in page.text
    assert "svg" in page.tags
    assert not {"script", "link", "src", "href"} & (page.tags | page.attributes)


def test_users_text_stays_text():
    hostile = "</title></pre><script>\"' onload=x {{ 7 * 7 }}"
    candidate = replace(
        REPORT.candidates[0],
        name=hostile,
        reason=f"{hostile}\udcff",
        steps=(hostile,),
        options={hostile: [hostile]},
        fidelity=(OutputFidelity(hostile, 30.0),),
    )
    entries = (entry(hostile, (hostile,), (Branch(hostile, 1, hostile, "shapes"),)),)
    source = SourceInfo(hostile, hostile)
    page = Page(replace(REPORT, chosen=hostile, source=source, candidates=(candidate,), entries=entries))
    assert hostile in page.text
    assert page.tags <= Page(REPORT).tags
    assert page.attributes <= Page(REPORT).attributes


def test_no_absolute_path_is_shown_but_node_names_are():
    reason = 'node /encoder/layer.0/MatMul failed in "/home/secret/.cache/x/forward.onnx"'
    report = replace(
        REPORT,
        output="/srv/secret plans/out/",
        source=SourceInfo("/home/my secret/model.py", "torch"),
        candidates=(replace(REPORT.candidates[0], reason=reason),),
        entries=(entry(branches=(Branch("/elsewhere/secret/layers.py", 3, "if x:", "values"),)),),
    )
    text = Page(report).text
    assert "secret" not in text
    for kept in ("load('out')", "model.py", "layers.py:3", '"forward.onnx"', "/encoder/layer.0/MatMul"):
        assert kept in text


def test_a_run_that_measured_nothing_has_no_plot_and_no_usage():
    page = Page(replace(REPORT, chosen=None, output=None, candidates=REPORT.candidates[-3:], entries=()))
    assert "svg" not in page.tags
    assert "import modelport" not in page.text


def test_faster_is_right_truer_is_up_and_area_is_size():
    points = {point.candidate.name: point for point in plot.lay_out(REPORT).points}
    small, large = points["onnx-int8"], points["onnx"]
    assert small.x > large.x and small.y > large.y > points["ts-script"].y
    assert (large.radius / small.radius) ** 2 == pytest.approx(268 / 67)


def test_the_winner_is_listed_first_and_nothing_is_numbered():
    page = render_html(replace(REPORT, candidates=REPORT.candidates[::-1]))
    assert re.findall("<h3>([^<]*)", page)[:3] == ["onnx-int8", "Source", "openvino-int8-static"]


def test_with_nothing_chosen_the_source_is_listed_first():
    assert re.findall("<h3>([^<]*)", render_html(replace(REPORT, chosen=None)))[0] == "Source"


def test_the_page_has_the_time_taken_and_an_overrun():
    page = render_html(replace(REPORT, seconds=62, phases={"loading": 7, "probing": 9}, over_budget="It ran <over>."))
    assert "Took 62 s: loading 7, probing 9." in page
    assert '<p class="warning lines">It ran &lt;over&gt;.</p>' in page


def test_a_candidate_that_was_timed_but_not_verified_is_listed_but_not_drawn():
    dropped = Candidate("dropped", "onnx", "fp32", "skipped", "it takes 1.31× the time", 18.6, speedup=2.2)
    report = replace(REPORT, candidates=(dropped, REPORT.candidates[0]))
    assert [point.label.text for point in plot.lay_out(report).points] == ["onnx-int8"]
    assert "18.6 ms" in Page(report).text
    assert dropped.reason in Page(report).text


def assert_named_apart_and_inside(report):
    laid_out = plot.lay_out(report)
    assert {point.label.text for point in laid_out.points} == {candidate.name for candidate in report.candidates}
    boxes = [point.label.box for point in laid_out.points]
    for a, b in itertools.combinations(boxes, 2):
        assert a.right <= b.left or b.right <= a.left or a.bottom <= b.top or b.bottom <= a.top
    for box, point in itertools.product(boxes, laid_out.points):
        assert math.dist((point.x, point.y), box.nearest(point.x, point.y)) > point.radius
        assert plot.LEFT <= box.left < box.right <= plot.WIDTH
        assert 0 <= box.top < box.bottom <= laid_out.bottom


@pytest.mark.parametrize("latency", [3, 10, 40])
@pytest.mark.parametrize("spread", [0, 0.4, 3])
def test_names_in_clusters_cover_no_name_and_no_marker(latency, spread):
    assert_named_apart_and_inside(crowd(latency, spread))


@pytest.mark.parametrize("snr", [-200, 30, 200])
@pytest.mark.parametrize("name", ["same", "onnx-int8-static-careful-shaped"])
def test_labels_of_coinciding_markers_stay_apart_and_inside(name, snr):
    same = tuple(timed(f"{name}-{number}", "verified", 10, 5, snr) for number in range(20))
    assert_named_apart_and_inside(replace(REPORT, candidates=same))


def test_a_name_too_long_for_the_plot_is_shortened_there_only():
    report = replace(REPORT, candidates=(replace(REPORT.candidates[0], name="W" * 150),))
    assert re.search(">W{10,30}…</text>", render_html(report))
    assert f"<h3>{'W' * 150}<" in render_html(report)
