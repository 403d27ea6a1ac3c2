import itertools
import math
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from report.stub_report import REPORT, entry, timed

from modelport.core.fidelity import OutputFidelity
from modelport.core.report import Branch, SourceInfo
from modelport.report import plot
from modelport.report.html import render_html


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


@pytest.mark.parametrize("snr", [-200, 30, 200])
def test_labels_of_coinciding_markers_stay_apart_and_inside(snr):
    crowd = tuple(timed(f"same-{number}", "verified", 10, 5, snr) for number in range(20))
    labels = [point.label for point in plot.lay_out(replace(REPORT, candidates=crowd)).points]
    assert min(itertools.starmap(math.dist, itertools.combinations(labels, 2))) > plot.LABEL_CLEARANCE
    assert all(0 < x < plot.WIDTH and 0 < y < plot.HEIGHT for x, y in labels)
