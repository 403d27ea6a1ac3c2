import sys

import pyarrow.parquet
import pytest

from modelport.build.samples import text_files
from modelport.build.samples.read import read_samples
from modelport.runtime.core.errors import InputError


def save(path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=1000)
    return path


def test_rows_are_samples_as_in_any_table(tmp_path):
    save(tmp_path / "a.parquet", idx=[0, 1, 2], Sentence=["très bon", None, "bad"], label=[1.0, 0.0, float("nan")])
    (tmp_path / "_SUCCESS").touch()
    samples = [(sample.name, sample.data, sample.label) for sample in read_samples(tmp_path)]
    assert samples == [("a.parquet:1", "très bon", "1"), ("a.parquet:3", "bad", None)]


def test_the_transcripts_of_embedded_audio_are_not_taken_for_the_samples(tmp_path):
    path = save(tmp_path / "a.parquet", audio=[{"bytes": b"RIFF", "path": "a.wav"}], text=["hello"])
    with pytest.raises(InputError, match='images or audio under "audio"'):
        read_samples(path)


def test_the_size_limit_counts_what_a_file_unpacks_to(tmp_path, monkeypatch):
    path = save(tmp_path / "a.parquet", text=["word " * 200] * 1000)
    monkeypatch.setattr(text_files, "MAX_TEXT_BYTES", 100_000)
    with pytest.raises(InputError, match="over the limit"):
        read_samples(path)


def test_without_pyarrow_the_error_names_the_extra(tmp_path, monkeypatch):
    path = save(tmp_path / "a.parquet", text=["good"])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"modelport\[parquet\]"):
        read_samples(path)
