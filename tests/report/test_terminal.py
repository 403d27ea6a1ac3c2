import io
from dataclasses import replace
from unittest import mock

import pytest
from report.stub_report import REPORT, entry
from rich.console import Console

from modelport.report.terminal import print_report


def printed(report, encoding="utf-8"):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    print_report(report, Console(file=stream, width=80, color_system=None))
    stream.seek(0)
    return stream.read()


def test_each_candidate_has_its_figures_and_one_line_of_reason_within_80_columns():
    text = printed(REPORT)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "torch source 41.0 ms 1.00x 268 MB - -" in lines
    assert "* onnx-int8 verified 14.2 ms 2.89x 67.0 MB 27.3 dB 99.5%" in lines
    for expected in ("accuracy 0.905 (95%: 0.872 to 0.930)", "is wrong at", "model.py:31", "warning: axis tokens"):
        assert expected in text
    assert "Use --to ts-script" not in text
    assert max(map(len, text.splitlines())) <= 80


def test_the_throughput_objective_shows_throughput():
    assert "70.4/s" in printed(replace(REPORT, objective="throughput"))


def test_with_nothing_chosen_the_whole_reasons_replace_the_python():
    text = printed(replace(REPORT, chosen=None))
    assert "Use --to ts-script" in text
    assert "import modelport" not in text


def test_a_long_name_is_kept_whole_without_widening_the_table():
    name = "long-" * 10
    text = printed(replace(REPORT, candidates=(replace(REPORT.candidates[0], name=name),)))
    assert name in text
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("inputs", [("x", "y"), ("x", "cache.0"), ("class",), ('it\'s "so"\n',)])
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_the_last_three_lines_run_as_python(inputs, encoding):
    output = "a long [red]path's é " * 8
    report = replace(REPORT, output=output, entries=(entry("enc", inputs), entry("dec")))
    with mock.patch("modelport.load", create=True) as load:
        exec("\n".join(printed(report, encoding).splitlines()[-3:]), {})
    assert load.mock_calls == mock.call(output).entry("enc")(**dict.fromkeys(inputs, ...)).call_list()


def test_users_text_is_neither_markup_nor_escapes():
    hostile = "[/bold] :smile: \x1b]0;title\x07\x9b2J\r"
    candidate = replace(REPORT.candidates[1], name=hostile, reason=hostile)
    text = printed(replace(REPORT, candidates=(candidate,), warnings=(hostile,), chosen=hostile))
    assert text.count("[/bold] :smile:") == 4
    assert text.replace("\n", "").isprintable()
