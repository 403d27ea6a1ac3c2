"""Which rows and columns of a table are samples."""

import pytest

from modelport.runtime.core.errors import InputError

INTENTS = [("order a taxi", "travel"), ("play some jazz", "music"), ("what day is it", "clock"), ("call mum", "phone")]
FILMS = [("a good film", "1"), ("a bad film", "0")]


def table(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("header", ["query,text", "query,passage", "query,document", "question,text"])
def test_a_query_and_its_text_are_a_pair(read, header):
    assert read("a.csv", f"{header},label\nwhy,because,1\n") == [(("why", "because"), "1")]


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", "title,text,label\nDune,long,1\n", '"title", "text"'),
        ("a.csv", "text,target_text\nyes,ja\n", '"text", "target_text"'),
        ("a.csv", "topic,text\nshould zoos be closed,yes\n", '"topic", "text"'),
        ("a.csv", "text,frage\nit is blue,what colour is it\n", '"text", "frage"'),
        ("a.csv", "text,其他\n很好,这部电影好看吗\n", '"text", "其他"'),
        ("a.csv", ",text\nwhat colour is it,it is blue\n", '"column_1", "text"'),
        ("a.csv", "premise,hypothesis,context\na,b,c\n", '"premise", "hypothesis", "context"'),
        ("a.csv", "who did it,he did it,1\nwhat is that,a cat,0\n", '"column_1", "column_2"'),
        ("a.jsonl", '{"prompt": "hi", "response": "hello"}', '"prompt", "response"'),
    ],
)
def test_no_column_of_text_is_dropped_in_silence(read, name, content, columns):
    with pytest.raises(InputError, match=f"{columns}.*--text-column"):
        read(name, content)


def test_a_column_that_was_asked_for_is_read_alone(read):
    assert read("a.csv", "title,text\nDune,long\n", text_columns=["text"]) == [("long", None)]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("label_text", ("very good", "very bad")),
        ("author", ("Ann Lee", "Bo Ek")),
        ("date", ("Mon Apr 6", "Tue Apr 7")),
        ("review_id", ("a1", "b2")),
        ("origin", ("New York", "New York")),
        ("text_parse", ("( a ( good film ) )", "( a ( bad film ) )")),
        ("code", ("x7", "y9")),
    ],
)
def test_details_beside_the_text_are_passed_over(read, name, cells):
    rows = [(cell, *film) for cell, film in zip(cells, FILMS, strict=True)]
    assert read("a.csv", table([(name, "text", "label"), *rows])) == FILMS


@pytest.mark.parametrize("place", [0, 1, 3])
@pytest.mark.parametrize(
    "row", [("review", "other"), ("comment", "music"), ("text", "phone"), ("set a goal", "target")]
)
def test_a_sample_that_resembles_a_header_is_kept(read, row, place):
    rows = [*INTENTS[:place], row, *INTENTS[place:]]
    assert read("a.csv", table(rows)) == rows


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (table(FILMS), FILMS),
        (table([("text", "1"), *FILMS]), [("text", "1"), *FILMS]),
        ("My export\n\n" + table(FILMS), FILMS),
        ("My export\n,\n" + table(FILMS), FILMS),
        ("# Source: me\n" + table(FILMS), FILMS),
        ("1\ta good film\n0\ta bad film\n", FILMS),
        ("7,so good,1\n8,so bad,0\n9,so fine,1\n", [("so good", "1"), ("so bad", "0"), ("so fine", "1")]),
        ("7,so good\n8,so bad\n9,so fine\n", [("so good", None), ("so bad", None), ("so fine", None)]),
        ("play jazz\ncall mum\nreview\n", [("play jazz", None), ("call mum", None), ("review", None)]),
    ],
)
def test_a_table_without_a_header_keeps_every_row(read, content, rows):
    assert read("a.csv", content) == rows


def test_a_stray_line_does_not_turn_rows_without_a_header_into_text(read):
    with pytest.raises(InputError, match=r"a\.csv:2 has 2 cell.*the first row has 1"):
        read("a.csv", "my own export\n" + table(FILMS))


def test_columns_without_a_header_are_named_by_their_place(read):
    rows = read("a.csv", "who did it,he did,1\nwhat is it,a cat,0\n", text_columns=["column_2", "column_1"])
    assert rows == [(("he did", "who did it"), "1"), (("a cat", "what is it"), "0")]


@pytest.mark.parametrize("header", ["review,stars", "review,y", "body,rating", "0,1", "Export, by me\nreview,stars"])
def test_a_header_with_unusual_names_is_no_sample(read, header):
    assert [text for text, _ in read("a.csv", f"{header}\n{table(FILMS)}")] == [text for text, _ in FILMS]


@pytest.mark.parametrize("header", ["text,mood", "utterance,topic", "satz,label"])
def test_a_header_over_words_is_no_sample(read, header):
    assert [text for text, _ in read("a.csv", f"{header}\n{table(INTENTS)}")] == [text for text, _ in INTENTS]


def test_an_unknown_name_over_many_repeated_classes_is_a_header(read):
    assert len(read("a.csv", "review,verdict\n" + table(INTENTS * 3))) == 12


@pytest.mark.parametrize("separator", ",;|\t")
@pytest.mark.parametrize("above", [[], [("sentence", "label")], [("My export",), ("Text", "Label")]])
def test_a_table_saved_as_txt_is_a_table(read, separator, above):
    assert read("a.txt", table([*above, *FILMS], separator)) == FILMS


def test_json_lines_saved_as_txt_are_a_table(read):
    assert read("a.txt", '{"text": "a good film", "label": 1}\n{"text": "a bad film", "label": 0}\n') == FILMS


@pytest.mark.parametrize(
    "lines",
    [
        ["yes, please", "no, please", "well, please"],
        ["review, then merge", "stop, then look"],
        ["it costs 1,000", "it weighs 2,500"],
        ["one\ttab", "and none", "here either"],
        ["{braces} are fine", "so is this"],
    ],
)
def test_lines_with_punctuation_are_no_table(read, lines):
    assert read("a.txt", "\n".join(lines)) == [(line, None) for line in lines]
