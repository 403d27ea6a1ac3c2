import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelport.build.samples.read import read_samples
from modelport.runtime.core.errors import InputError

CLEAN = 'text,label\n"Café, très bon",1\n"a ""so-so"" film",0\n'
ROWS = [("Café, très bon", "1"), ('a "so-so" film', "0")]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_usual_encoding_and_line_end_reads_alike(read, encoding, end):
    assert read("a.csv", CLEAN.replace("\n", end).encode(encoding)) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("semicolons.csv", 'sep=;\ntext;label\nCafé, très bon;1,0\n"a ""so-so"" film";0E+00\n'),
        ("tabs.csv", 'text\tlabel\nCafé, très bon\t1\na "so-so" film\t0\n'),
        ("padded.csv", ' Text , LABEL ,\n\n "Café, très bon" , 1 ,\n,,\n"a ""so-so"" film",0,\n'),
        ("titled.csv", f"Review\nExported today, by me\n\n{CLEAN}Total,1.5\n"),
        ("fenced.csv", f"```csv\n{CLEAN}```\n"),
        ("joined.csv", CLEAN.replace('\n"a', '\n\ufefftext,label\n"a')),
        ("indexed.csv", ',body,label\n0,"Café, très bon",1\n1,,1\n2,"a ""so-so"" film",0\n'),
        ("a.jsonl", '{"Text": "Café, très bon", "label": 1}\n\n{\n"text": "a \\"so-so\\" film", "label": "0"}'),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(read, name, content):
    assert read(name, content) == ROWS


@pytest.mark.parametrize(
    ("cell", "label"), [("NaN", None), ("n/a", None), ("#DIV/0!", None), ("none", "none"), ("e\u0301te\u0301", "été")]
)
def test_a_label_is_read_as_what_it_stands_for(read, cell, label):
    assert read("a.csv", f"text,label\ngood,{cell}\n") == [("good", label)]


def test_lines_are_samples_named_by_their_number(tmp_path):
    (tmp_path / "a.txt").write_text("one, two\n\n three\u2028four \n", encoding="utf-8")
    named = {sample.name: sample.data for sample in read_samples(tmp_path)}
    assert named == {"a.txt:1": "one, two", "a.txt:3": "three\u2028four"}


def test_stray_quotes_in_a_tsv_do_not_join_rows(read):
    assert read("a.tsv", 'sentence\tlabel\n"opens\t1\ncloses"\t0\n') == [('"opens', "1"), ('closes"', "0")]


def test_a_lone_column_keeps_its_commas(read):
    assert read("a.csv", "text\nyes, please\nno, thanks\n") == [("yes, please", None), ("no, thanks", None)]


def test_pairs_are_guessed_and_columns_can_be_chosen(read):
    table = "idx,premise,hypothesis,gold,label\n0,p,h,yes,1\n"
    assert read("a.csv", table) == [(("p", "h"), "1")]
    assert read("a.csv", table, text_columns=["Hypothesis"], label_column="gold") == [("h", "yes")]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", "title,body,label\na,b,1\n", '"title", "body".*--text-column'),
        ("a.csv", "fine,good\npoor,bad\n", "add a header row"),
        ("a.csv", "text,text\na,b\n", "2 columns"),
        ("a.csv", "text,label\nfine, really,1\n", "a.csv:2 has 3 cell"),
        ("a.tsv", "text\tlabel\nfine\t1\ncut sho", "a.tsv:3 has 1 cell"),
        ("a.csv", 'text,label\nfine,1\n"cut sho', "a.csv:3 is truncated"),
        ("a.csv", "text,label\n", "no samples"),
        ("a.jsonl", '{"text": "a"}\n{"text": "cut', "a.jsonl:2 is truncated"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}', "a.jsonl:2 has no text"),
        ("a.jsonl", "[" * 5000, "nested"),
        ("a.txt", " \n", "no samples"),
        ("a.txt", b"one\ntwo\0" + b"three" * 9, "line 2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_ambiguous_or_damaged_is_refused_with_its_place(read, name, content, said):
    with pytest.raises(InputError, match=said):
        read(name, content)


def test_whatever_the_csv_module_writes_is_read_back(tmp_path):
    texts = st.text('ab ,;|\t\n"é', min_size=1, max_size=8).map(str.strip).filter(bool)

    @seeded
    @given(st.lists(texts, min_size=1, max_size=4), st.sampled_from(",;\t|"), st.booleans())
    def check(written, separator, labelled):
        rows = [("text", "label"), *((text, "1") for text in written)]
        with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator if labelled else ",").writerows(row[: 1 + labelled] for row in rows)
        assert [sample.data for sample in read_samples(tmp_path / "a.csv")] == written

    check()


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.txt"])
def test_fuzzed_text_gives_only_our_error(read, name):
    pieces = [
        b"text",
        b"label",
        b"sep=",
        b'{"text":',
        b"null",
        b"\xff\xfe",
        *(bytes([c]) for c in b',;\t\n\r" []}1\0\xe9'),
    ]

    @seeded
    @given(st.lists(st.sampled_from(pieces), max_size=14).map(b"".join))
    def check(content):
        try:
            assert read(name, content)
        except InputError as error:
            assert name in str(error)

    check()
