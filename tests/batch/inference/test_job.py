import csv
import datetime
import io
import json
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import modelport
from modelport.batch.inference.answering import Answered
from modelport.batch.inference.job import InferenceJob, answer_here, run_job
from modelport.batch.inference.table import RowBatch
from modelport.batch.inference.writers import write_parquet
from tests.batch.inference.tables import numbered_table, sentences, start_run, wait_for_a_chunk, write_csv
from tests.driving import command


def run(bundle, source, output, execute=answer_here, **settings):
    return run_job(InferenceJob(bundle, source, output, **settings), execute, lambda _: None)


def read(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row | {"answer": json.loads(row["answer"] or "null"), "error": row["error"] or None} for row in rows]


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".csv"])
def test_every_row_keeps_its_cells_and_gets_the_source_s_answer_or_an_error(embedder, tmp_path, suffix):
    model, bundle = embedder
    texts = ["a good film", "", 'Ada,\nin "Paris"']
    source = write_csv(tmp_path / "in.csv", [("Zip", "Text"), *zip(["007", "010", "1e5"], texts, strict=True)])
    done = command("run", bundle, "--input", source, "-o", tmp_path / f"out{suffix}", status=1)
    rows = read(tmp_path / f"out{suffix}")
    assert list(rows[0]) == ["Zip", "Text", "answer", "error"]
    assert [(row["Zip"], row["Text"]) for row in rows] == list(zip(["007", "010", "1e5"], texts, strict=True))
    assert [row["error"] for row in rows] == [None, 'There is no text under "Text".', None]
    np.testing.assert_allclose([rows[0]["answer"], rows[2]["answer"]], model.encode(texts[::2]), atol=1e-5)
    assert rows[1]["answer"] is None
    assert "1 row(s) have an error" in done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", f"out{suffix}"}


def test_a_vector_for_each_token_survives_the_checkpoint_and_parquet(tmp_path):
    answers = [np.ones((2, 3), np.float32), None, np.arange(3, dtype=np.float32)[None]]
    saved = Answered.from_bytes(Answered(answers, [None, "bad", None], []).to_bytes())
    kind = pyarrow.list_(pyarrow.list_(pyarrow.float32()))
    write_parquet(tmp_path / "a.parquet", {"answer": kind}, lambda: [RowBatch({"answer": saved.answers}, saved.errors)])
    assert [row["answer"] for row in read(tmp_path / "a.parquet")] == [[[1] * 3] * 2, None, [[0, 1, 2]]]


def test_only_csv_escapes_what_looks_like_a_formula(embedder, tmp_path):
    cells = ["=1+1", "@a", " +b", "-2+3", "\tx", "-1.5", "a=b"]
    source = write_csv(tmp_path / "in.csv", [("text", "=name"), *(("good", cell) for cell in cells)])
    for name in ("out.csv", "out.jsonl"):
        run(embedder[1], source, tmp_path / name)
    assert [row["=name"] for row in read(tmp_path / "out.jsonl")] == cells
    assert [row["'=name"] for row in read(tmp_path / "out.csv")] == [f"'{cell}" for cell in cells[:5]] + cells[5:]


def test_parquet_keeps_its_types_and_json_gets_types(embedder, tmp_path):
    columns = {"text": ["good", "bad"], "day": [datetime.date(2020, 1, 2), None], "n": pyarrow.array([1, 2], "int8")}
    pyarrow.parquet.write_table(table := pyarrow.table(columns), tmp_path / "in.parquet")
    run(embedder[1], tmp_path / "in.parquet", tmp_path / "out.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").select(list(columns)).equals(table)
    run(embedder[1], tmp_path / "in.parquet", tmp_path / "out.csv")
    assert [row["day"] for row in read(tmp_path / "out.csv")] == ["2020-01-02", ""]
    (tmp_path / "in.jsonl").write_text('{"text": "a", "n": 1, "mixed": [1]}\n{"text": "a", "n": 2.5, "mixed": "x"}')
    run(embedder[1], tmp_path / "in.jsonl", tmp_path / "json.parquet")
    assert [(row["n"], row["mixed"]) for row in read(tmp_path / "json.parquet")] == [(1, "[1]"), (2.5, "x")]


def test_images_are_read_from_a_folder_a_column_of_names_or_parquet_cells(colours, tmp_path):
    (folder := tmp_path / "photos" / "more").mkdir(parents=True)
    for name, colour in {"2.png": "red", "10.JPG": "blue"}.items():
        Image.new("RGB", (9, 9), colour).save(folder / name)
    (folder / "3.png").write_text("no image")
    (folder / "notes.docx").write_text("left out")
    with pytest.warns(UserWarning, match="notes.docx"):
        assert run(colours, folder.parent, tmp_path / "a.parquet").failed == 1
    rows = read(tmp_path / "a.parquet")
    assert [row["file_name"] for row in rows] == ["more/2.png", "more/3.png", "more/10.JPG"]
    assert [row["answer"] and row["answer"][0]["label"] for row in rows] == ["red", None, "blue"]
    assert "3.png is truncated, damaged or not an image" in rows[1]["error"]

    listed = write_csv(tmp_path / "list.csv", [("id", "photo"), (1, r"photos\more\2.png"), (2, "gone.png")])
    run(colours, listed, tmp_path / "b.jsonl", options={"top_k": 1})
    first, second = read(tmp_path / "b.jsonl")
    assert (first["answer"], "gone.png" in second["error"]) == ([{"label": "red", "score": 1.0}], True)

    Image.new("RGB", (9, 9), "green").save(file := io.BytesIO(), "PNG")
    cells = [{"bytes": file.getvalue(), "path": None}, {"bytes": b"junk", "path": "x.png"}]
    pyarrow.parquet.write_table(pyarrow.table({"image": cells, "label": [1, 2]}), tmp_path / "in.parquet")
    run(colours, tmp_path / "in.parquet", tmp_path / "c.jsonl")
    first, second = read(tmp_path / "c.jsonl")
    assert (first["answer"][0]["label"], second["error"][:18]) == ("green", "x.png is truncated")


def test_a_folder_of_documents_or_of_tables_is_one_table(embedder, tmp_path):
    model, bundle = embedder
    for folder, suffix, header in (("documents", "txt", ""), ("shards", "csv", "text\n")):
        (tmp_path / folder).mkdir()
        for number, text in enumerate(["a good film", "bad"]):
            (tmp_path / folder / f"{number}.{suffix}").write_text(f"{header}{text}\n")
        run(bundle, tmp_path / folder, tmp_path / f"{folder}.jsonl")
        found = [row["answer"] for row in read(tmp_path / f"{folder}.jsonl")]
        np.testing.assert_allclose(found, model.encode(["a good film", "bad"]), atol=1e-5)


def test_a_wrong_option_or_a_taken_name_ends_the_run_and_leaves_nothing(embedder, tmp_path):
    source = write_csv(tmp_path / "in.csv", [("text", "answer"), ("good", "1")])
    with pytest.raises(modelport.InputError, match="--answer-column"):
        run(embedder[1], source, tmp_path / "out.csv")
    with pytest.raises(modelport.InputError, match='no option "top_k"'):
        run(embedder[1], source, tmp_path / "out.csv", answer_column="vector", options={"top_k": 1})
    assert list(tmp_path.iterdir()) == [source]
    run(embedder[1], source, tmp_path / "out.csv", answer_column="vector")
    assert (tmp_path / "out.csv").read_text().startswith("text,answer,vector,vector_error\n")
    with pytest.raises(modelport.InputError, match="--force"):
        run(embedder[1], source, tmp_path / "out.csv", answer_column="vector")


def test_a_run_that_is_killed_three_times_gives_the_same_rows(embedder, tmp_path):
    source, output = numbered_table(tmp_path / "in.csv", 30_000), tmp_path / "out.parquet"
    for _ in range(3):
        with start_run(embedder[1], "--input", source, "-o", output) as killed:
            wait_for_a_chunk(killed)
            killed.kill()
        assert not output.exists()
    assert 0 < run(embedder[1], source, output).resumed < 30_000
    run(embedder[1], source, tmp_path / "whole.parquet")
    assert output.read_bytes() == (tmp_path / "whole.parquet").read_bytes()
    assert [row["id"] for row in read(output)] == list(map(str, range(30_000)))


def test_answers_to_another_input_are_not_resumed_and_two_runs_do_not_share_an_output(embedder, tmp_path):
    source, output = numbered_table(tmp_path / "in.csv", 5000), tmp_path / "out.jsonl"

    def interrupted(job, bundle, chunks):
        yield next(answer_here(job, bundle, chunks))
        with pytest.raises(modelport.InputError, match="Another run is writing"):
            run(embedder[1], source, output)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(embedder[1], source, output, interrupted)
    numbered_table(source, 5001)
    with pytest.warns(UserWarning, match="starts over"):
        assert run(embedder[1], source, output).resumed == 0
    np.testing.assert_allclose(read(output)[0]["answer"], embedder[0].encode(sentences(5001)[0]), atol=1e-5)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(embedder, tmp_path):
    peaks = []
    for count in (10, 8_000, 32_000):
        source = numbered_table(tmp_path / f"{count}.csv", count)
        tracemalloc.start()
        run(embedder[1], source, tmp_path / f"{count}.parquet")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
