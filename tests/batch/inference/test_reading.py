import csv
import json
import random

import pytest

from modelport.batch.inference.items import BadRow, ask
from modelport.batch.inference.readers import open_table
from modelport.runtime.core.errors import InputError
from modelport.runtime.tasks.record import TaskRecord
from tests.batch.inference.tables import sentences, write_csv

EMBED = TaskRecord("embed", "text")
PIECES = ["déjà vu", "the café", "très bien", ", ", ";", '"', "\n", "\t", " ", "=1+1", "007", "|", "über"]


def rows_of(path):
    table = open_table(path, ())
    return [table.columns, *(row for batch in table.batches() for row in zip(*batch.columns.values(), strict=True))]


def items_of(path, task=EMBED, named=()):
    return list(ask(open_table(path, named), task, named).items())


@pytest.mark.parametrize("seed", range(60))
def test_a_table_saved_in_a_random_way_keeps_every_cell(tmp_path, seed):
    chance = random.Random(seed)
    cells = ["".join(["la forêt ", *chance.choices(PIECES, k=4)]) for _ in range(40)]
    rows = [("Row ID", "Text", "code"), *((f"{n:03}", cell, chance.choice(PIECES)) for n, cell in enumerate(cells))]
    path = write_csv(
        tmp_path / "table.csv",
        rows,
        chance.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]),
        delimiter=chance.choice(",;\t|"),
        lineterminator=chance.choice(["\n", "\r\n", "\r"]),
        quoting=chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    assert rows_of(path) == rows
    assert items_of(path) == cells


def test_an_encoding_that_shows_only_late_is_found(tmp_path):
    late = ["Größe und Übermaß für später", "déjà vu à la fenêtre"]
    path = write_csv(tmp_path / "late.csv", [["text"], *zip(sentences(5000) + late)], "cp1252")
    assert items_of(path)[-2:] == late


def test_a_title_blank_rows_and_a_repeated_header_are_no_rows(tmp_path):
    (path := tmp_path / "t.csv").write_text('Reviews of May\n\nid, text\n1, "good, too" \n,\n\nid, text\n2, bad\n')
    assert rows_of(path) == [("id", "text"), ("1", "good, too"), ("2", "bad")]
    assert "title" in open_table(path, ()).notes[0]


def test_each_malformed_row_costs_only_itself(tmp_path):
    lines = [b"id,text", "1,café".encode(), b'2,"never closed', b"3,fine", b"4,one,too many", b"5", b"6,", b"7,\xff"]
    (path := tmp_path / "t.csv").write_bytes(b"\n".join([*lines, '8,"naïve, too"'.encode()]))
    found = [item.error[:22] if isinstance(item, BadRow) else item for item in items_of(path)]
    assert found == [
        *("café", "Line 3 has a quote tha", "fine", "Line 5 has 3 cell(s), ", "Line 6 has 1 cell(s), "),
        *("There is no text under", 'The text under "text" ', "naïve, too"),
    ]
    assert rows_of(path)[4] == ("4", "one,too many")


def test_stray_quotes_in_a_tsv_are_text(tmp_path):
    (path := tmp_path / "t.tsv").write_text('sentence\tlabel\n"so he said\t1\nand left"\t0\n')
    assert items_of(path) == ['"so he said', 'and left"']


def test_json_lines_keep_keys_that_come_late_and_survive_a_broken_line(tmp_path):
    (path := tmp_path / "t.jsonl").write_text('{"text": "a"}\n{"text": "b\n\n{"text": "c", "n": [1]}\n')
    assert rows_of(path) == [("text", "n"), ("a", None), (None, None), ("c", [1])]
    assert "Line 2" in items_of(path)[1].error
    (array := tmp_path / "t.json").write_text(json.dumps([{"text": "a"}, {"text": "b"}], indent=2))
    assert items_of(array) == ["a", "b"]


def test_a_column_that_is_not_clear_is_asked_for(tmp_path):
    path = write_csv(tmp_path / "t.csv", [("Title", "Body"), ("a good film", "this is the short one")])
    with pytest.raises(InputError, match="--text-column"):
        items_of(path)
    assert items_of(path, named=["body"]) == ["this is the short one"]
    assert items_of(path, TaskRecord("rerank", "text"), ["Body", "Title"]) == [("this is the short one", "a good film")]
    with pytest.raises(InputError, match="a query and a passage"):
        items_of(path, TaskRecord("rerank", "text"), ["Body"])
