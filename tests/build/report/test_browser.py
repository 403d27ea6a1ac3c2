"""The page as a real Chromium lays it out. One run measures every variant, each in a frame of its own."""

import html
import itertools
import json
import os
import re
import shutil
import subprocess
import urllib.parse
from dataclasses import replace

import pytest

from modelport.build.core.fidelity import OutputFidelity
from modelport.build.core.report import Branch, SourceInfo
from modelport.build.report.html import render_html
from tests.build.report.stub_report import REPORT, crowd, entry

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")

HOSTILE = "</title></pre></svg>\"'><img src=x onerror=top.ran=1><script>top.ran=1</script>" + "W" * 80
MEASURE = """
const lightness = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(v => v / 255)
  .map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4)
  .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0);
function measure(view) {
  const page = view.document, style = element => view.getComputedStyle(element);
  page.querySelectorAll("details").forEach(each => each.open = true);
  const behind = e => style(e).backgroundColor.startsWith("rgba") ? behind(e.parentElement) : style(e).backgroundColor;
  const texts = [...page.body.querySelectorAll(":not(title)")]
    .filter(e => [...e.childNodes].some(node => node.nodeType == 3 && node.data.trim()));
  const contrast = e => {
    const pair = [e.ownerSVGElement ? style(e).fill : style(e).color, behind(e)].map(c => lightness(c) + 0.05);
    return Math.max(...pair) / Math.min(...pair);
  };
  const scale = e => e.ownerSVGElement ? e.ownerSVGElement.getScreenCTM().a : 1;
  const edges = selector => [...page.querySelectorAll(selector)].map(e => e.getBoundingClientRect().toJSON());
  return {
    names: edges("svg .name"),
    plot: edges("svg")[0],
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    background: lightness(style(page.body).backgroundColor),
    contrast: Math.min(...texts.map(contrast)),
    smallest: Math.min(...texts.map(e => parseFloat(style(e).fontSize) * scale(e))),
    bars: [...page.querySelectorAll(".bar")].map(e => e.getBoundingClientRect().width),
    headings: [...page.querySelectorAll("h1, h2")].map(e => e.textContent),
    foreign: page.querySelectorAll("img, script").length + view.performance.getEntriesByType("resource").length,
    ran: Boolean(window.ran),
  };
}
onload = () => document.body.textContent = "RESULT" + encodeURIComponent(JSON.stringify(Object.fromEntries(
  [...document.querySelectorAll("iframe")].map(frame => [frame.name, measure(frame.contentWindow)]))));
"""


def hostile_page():
    candidate = replace(
        REPORT.candidates[0], name=HOSTILE, reason=HOSTILE, steps=(HOSTILE,), fidelity=(OutputFidelity(HOSTILE, 30.0),)
    )
    branch = Branch(HOSTILE, 1, HOSTILE, "shapes")
    named = replace(entry(HOSTILE, (HOSTILE,), (branch,)), operator_ms={HOSTILE: 1.0})
    report = replace(
        REPORT, chosen=HOSTILE, source=SourceInfo(HOSTILE, "torch"), candidates=(candidate,), entries=(named,)
    )
    # Without its policy, so that it is the escaping that is tested.
    return re.sub("<meta http-equiv.*", "", render_html(report))


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder, page = tmp_path_factory.mktemp("browser"), render_html(REPORT)
    variants = {
        "desk": (page, 1200, "light"),
        "phone": (page, 360, "light"),
        "dark": (page, 360, "dark"),
        "crowd": (render_html(crowd()), 360, "light"),
        "hostile": (hostile_page(), 360, "light"),
    }
    frames = (
        f'<iframe name="{name}" style="width: {width}px; color-scheme: {scheme}" srcdoc="{html.escape(text)}"></iframe>'
        for name, (text, width, scheme) in variants.items()
    )
    (folder / "frames.html").write_text(f'<meta charset="utf-8"><script>{MEASURE}</script>{"".join(frames)}', "utf-8")
    flags = [
        "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
        "--disable-component-update", "--disable-sync", "--hide-scrollbars", f"--user-data-dir={folder / 'profile'}",
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]  # fmt: skip
    command = [CHROMIUM, *flags, "--dump-dom", (folder / "frames.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(urllib.parse.unquote(re.search("<body>RESULT([^<]*)", shown)[1]))


@pytest.mark.parametrize("variant", ["desk", "phone", "dark", "crowd", "hostile"])
def test_it_fits_the_screen_and_can_be_read(seen, variant):
    assert seen[variant]["overflow"] == 0
    assert seen[variant]["contrast"] >= 4.5
    assert seen[variant]["smallest"] >= 10


@pytest.mark.parametrize(("variant", "count"), [("desk", 5), ("crowd", 12), ("hostile", 1)])
def test_names_in_the_plot_are_drawn_apart_and_inside(seen, variant, count):
    names, plot = seen[variant]["names"], seen[variant]["plot"]
    assert len(names) == count
    for name in names:
        assert plot["left"] <= name["left"] < name["right"] <= plot["right"]
        assert plot["top"] <= name["top"] < name["bottom"] <= plot["bottom"]
    for a, b in itertools.combinations(names, 2):
        assert a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]


def test_it_follows_the_colour_scheme(seen):
    assert seen["dark"]["background"] < 0.05 < 0.9 < seen["phone"]["background"]


def test_it_has_every_section_and_bars_to_scale(seen):
    sections = ["How to use it", "Speed against fidelity", "Candidates", "Time per operator", "Signature of forward"]
    assert seen["desk"]["headings"][1:] == sections
    assert seen["desk"]["bars"][0] / seen["desk"]["bars"][1] == pytest.approx(9.1 / 2.6, rel=0.02)


def test_hostile_names_stay_text_and_nothing_is_fetched(seen):
    assert seen["hostile"]["headings"][0] == HOSTILE
    assert not any(variant["ran"] or variant["foreign"] for variant in seen.values())
