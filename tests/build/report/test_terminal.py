import io
from dataclasses import replace
from unittest import mock

import pytest
from rich.cells import cell_len
from rich.console import Console

from modelport.build.core.report import Candidate, StreamInfo
from modelport.build.report.terminal import print_report
from tests.build.report.stub_report import REPORT, entry, timed


def printed(report, encoding="utf-8"):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    print_report(report, Console(file=stream, width=80, color_system=None))
    stream.seek(0)
    return stream.read()


def table(report, encoding="utf-8"):
    """The lines under the heading."""
    return printed(report, encoding).split("\n\n")[1].splitlines()[1:]


def with_loser(reason, status="rejected", name="loser"):
    winner = replace(REPORT.candidates[0], metric=None)
    return replace(REPORT, candidates=(timed(name, status, 20, 67, 12, reason), winner))


def test_the_winner_has_its_figures_and_a_loser_one_line_of_reason_within_80_columns():
    text = printed(REPORT)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "torch source 41.0 ms 1.00x 268 MB - -" in lines
    assert "* onnx-int8 verified 14.2 ms 2.89x 67.0 MB 27.3 dB 99.5%" in lines
    for expected in ("accuracy 0.905 (95%: 0.872 to 0.930)", "is wrong at", "model.py:31", "warning: axis tokens"):
        assert expected in text
    assert "Use --to ts-script" not in text
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("objective", ["latency", "throughput", "size"])
def test_the_order_is_winner_source_fallback_then_by_speed_with_the_untimed_last(objective):
    winner, *others = REPORT.candidates
    others = [replace(each, path="f.pt", reason=None) if each.name == "ts-script" else each for each in others]
    report = replace(REPORT, objective=objective, candidates=(*others[4:], *others[:4], replace(winner, metric=None)))
    assert [line[2:].split()[0] for line in table(report)] == [
        "onnx-int8", "torch", "ts-script", "openvino-int8-static", "openvino", "onnx",
        "ts-trace", "pt2", "openvino-bf16",
    ]  # fmt: skip


def test_a_loser_has_only_its_name_status_speed_and_reason():
    lines = [" ".join(line.split()) for line in table(REPORT)]
    assert "onnx verified 29.0 ms 2.04x slower than onnx-int8" in lines
    assert "openvino-bf16 skipped this CPU has no bf16" in lines


def test_every_candidate_in_the_bundle_keeps_its_figures_metric_and_streams():
    stream = StreamInfo("forward", 40, 20, 1e-6, 120, 119, 1.5, 2.5)
    other = replace(REPORT.candidates[0], name="other", path="other/forward.onnx", streams=(stream,))
    kept = " ".join(printed(replace(REPORT, candidates=(other,))).split())
    for expected in ("other verified 14.2 ms 2.89x 67.0 MB 27.3 dB 99.5%", "accuracy 0.905", "forward streamed"):
        assert expected in kept
    lost = printed(replace(REPORT, candidates=(replace(other, path=None),)))
    assert "accuracy" not in lost and "streamed" not in lost


@pytest.mark.parametrize(("encoding", "ellipsis"), [("utf-8", "…"), ("ascii", "...")])
@pytest.mark.parametrize("word", ["wrong ", "出力", "é\t"])
def test_a_long_reason_is_cut_to_one_line(word, encoding, ellipsis):
    _, _, line = table(with_loser(word * 60), encoding)
    assert line.endswith(ellipsis)
    assert 75 <= cell_len(line) <= 80


@pytest.mark.parametrize(
    ("reason", "latency", "expected"),
    [
        ("dropped before verification: it takes 1.31× the time of onnx-int8", 18.6, "18.6 ms it takes 1.31× the time"),
        ("not tried: at best it would take 1.9× the time of onnx-int8", None, "at best it would take 1.9× the time"),
        ("not tried: it is too large", None, "not tried: it is too large"),
    ],
)
def test_a_skipped_candidate_keeps_the_figure_in_its_reason(reason, latency, expected):
    skipped = Candidate("openvino-int8-static", "openvino", "int8", "skipped", reason, latency)
    line = table(replace(REPORT, candidates=(skipped, REPORT.candidates[0])))[-1]
    assert " ".join(line.split()).startswith(f"openvino-int8-static skipped {expected}")


def test_an_ascii_console_gets_an_x_for_times():
    assert table(with_loser("takes 1.86× the time"), "ascii")[-1].endswith("takes 1.86x the time")


def test_a_losers_name_is_cut_only_when_no_line_could_hold_it():
    _, _, line = table(with_loser("wrong", name="n" * 150))
    assert line.split()[1:] == ["rejected", "20.0", "ms"]
    assert "n…" in line and len(line) <= 80


@pytest.mark.parametrize(
    ("status", "reason", "times"),
    [("rejected", "why " * 30, 1), ("failed", "why\nand where", 1), ("failed", "why", 0), ("skipped", "why " * 30, 0)],
)
def test_the_page_is_named_once_if_a_fault_was_cut(status, reason, times):
    report = with_loser(reason, status)
    twice = replace(report, candidates=(*report.candidates, replace(report.candidates[0], name="second")))
    assert printed(twice).count("report.html") == times


@pytest.mark.parametrize("status", ["rejected", "failed", "not-run", "skipped"])
def test_with_nothing_chosen_a_reason_that_was_cut_follows_whole(status):
    reason = "why " * 30 + "the end"
    text = printed(replace(with_loser(reason, status), chosen=None))
    assert reason in " ".join(text.split())
    assert "report.html" not in text


def test_the_time_taken_and_an_overrun_come_before_the_python():
    phases = {"loading": 7.2, "probing": 9, "hold-out": 11, "building": 20, "timing": 8, "verifying": 6, "writing": 0.3}
    text = printed(replace(REPORT, seconds=61.8, phases=phases, over_budget="Loading outlasted the budget."))
    took = "Took 62 s: loading 7, probing 9, hold-out 11, building 20, timing 8, verifying 6, writing 0.3."
    assert took in " ".join(text.split())
    assert "verifying 6" in text
    assert "warning: Loading outlasted the budget." in text
    assert text.splitlines()[-3] == "import modelport"
    assert max(map(len, text.splitlines())) <= 80


def test_without_phases_the_total_stands_alone():
    assert "Took 62 s.\n" in printed(replace(REPORT, seconds=62, chosen=None))
    assert "Took" not in printed(REPORT)


def test_the_throughput_objective_shows_throughput():
    assert "70.4/s" in printed(replace(REPORT, objective="throughput"))


def test_with_nothing_chosen_the_whole_reasons_replace_the_python():
    text = printed(replace(REPORT, chosen=None))
    assert "Use --to ts-script" in text
    assert "import modelport" not in text


def test_a_long_name_is_kept_whole_without_widening_the_table():
    name = "long-" * 10
    for chosen in (name, "another"):
        text = printed(replace(REPORT, chosen=chosen, candidates=(replace(REPORT.candidates[0], name=name),)))
        assert name in text.split("\n\n")[1]
        assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("inputs", [("x", "y"), ("x", "cache.0"), ("class",), ('it\'s "so"\n',)])
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_the_last_three_lines_run_as_python(inputs, encoding):
    output = "a long [red]path's é× " * 8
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
    timing = printed(replace(REPORT, phases={hostile: 1}, over_budget=hostile))
    assert timing.count("[/bold] :smile:") == 2
    assert timing.replace("\n", "").isprintable()
    folded = printed(with_loser(hostile, name="[/bold]\x07"))
    assert folded.count("[/bold]") == 2
    assert folded.replace("\n", "").isprintable()
