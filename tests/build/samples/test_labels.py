import numpy as np
import pyarrow.parquet
import pytest

from modelport.build.core.request import SampleFiles
from modelport.build.samples.gather import from_files
from modelport.build.samples.read import read_samples
from modelport.runtime.core.errors import InputError


@pytest.fixture
def labels(tmp_path):
    """Makes an .npy file for each name, and gives the samples' labels."""

    def read(*names, **options):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / f"{name}.npy", [0])
        return [sample.label for sample in read_samples(tmp_path, **options)]

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", "file_name,label\nall/a.npy,cat\nall/b.npy,dog\n"),
        ("Labels.CSV", "class;image\ncat;a.npy\ndog;b.npy\n"),
        ("labels.csv", "id,breed\na,cat\nb,dog\n"),
        ("label.tsv", "all/a.npy\tcat\nall/b.npy\tdog\n"),
        ("labels.txt", "a.npy,cat\nb.npy,dog\n"),
        ("labels.jsonl", '{"file": "a.npy", "label": "cat"}\n{"file": "b.npy", "label": "dog"}'),
        ("metadata.csv", "all/a.npy,cat\nall/b.npy,dog\n"),
    ],
)
def test_a_table_that_names_the_files_labels_them(tmp_path, labels, name, content):
    (tmp_path / name).write_text(content)
    assert labels("all/a", "all/b") == ["cat", "dog"]


def test_metadata_may_be_parquet(tmp_path, labels):
    pyarrow.parquet.write_table(pyarrow.table({"file_name": ["a.npy"], "label": [3]}), tmp_path / "metadata.parquet")
    assert labels("a") == ["3"]


@pytest.mark.parametrize("content", ["id,label\n0,cat\n1,dog\n", "cat\ndog\n", "0,tench\n1,shark, white\n2,ray\n", ""])
def test_a_list_of_the_classes_labels_nothing(tmp_path, labels, content):
    (tmp_path / "labels.csv").write_text(content)
    assert labels("0", "1", "2", "3") == [None] * 4


def test_a_name_that_two_files_share_labels_neither(tmp_path, labels):
    (tmp_path / "labels.csv").write_text("id,label\na,1\nb,2\n")
    assert labels("x/a", "y/a", "y/b") == [None, None, "2"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("file,age,height\na.npy,1,2\n", '"age", "height".*--label-column'),
        ("file,label\na.npy,1,2\n", "labels.csv:2"),
        ("file,label\nb.npy,1\n", "names none"),
    ],
)
def test_a_faulty_table_of_labels_is_refused(tmp_path, labels, content, said):
    (tmp_path / "labels.csv").write_text(content)
    with pytest.raises(InputError, match=said):
        labels("a")


def test_metadata_outranks_a_labels_file_which_outranks_folders(tmp_path, labels):
    (tmp_path / "labels.csv").write_text("file,label\ncat/a.npy,1\n")
    assert labels("cat/a", "dog/a") == ["1", None]
    (tmp_path / "metadata.csv").write_text("file,label\ndog/a.npy,2\n")
    assert labels() == [None, "2"]


@pytest.mark.parametrize(
    "names", [("cat/a", "dog/a"), ("test/cat/a", "train/dog/a"), ("cat/take1/a", "dog/take2/a"), ("cat/x/a", "dog/x/a")]
)
def test_a_folder_for_each_class_gives_labels(labels, names):
    assert labels(*names) == ["cat", "dog"]


@pytest.mark.parametrize(
    "names",
    [
        ("test/a", "train/a"),
        ("speaker1/a", "speaker2/a"),
        ("0/a", "1/a"),
        ("1/a", "cat/a"),
        ("cat/a", "cat/b"),
        ("a", "cat/a", "dog/a"),
    ],
)
def test_other_folders_give_none(labels, names):
    assert set(labels(*names)) == {None}


@pytest.mark.parametrize(
    ("names", "class_names", "wanted"),
    [
        (("Sea_Lion/ann/a", "train/bo/a"), ("train", "sea lion"), ["1", "0"]),
        (("1/a", "5/a"), ("5", "3", "1"), ["2", "0"]),
        (("0/a", "1/a"), ("cat", "dog"), [None, None]),
        (("test/a", "train/a"), ("train", "bus"), [None, None]),
    ],
)
def test_the_models_class_names_decide_where_they_are_known(labels, names, class_names, wanted):
    assert labels(*names, class_names=class_names) == wanted


def test_folders_are_no_transcripts_for_a_speech_model(tmp_path, labels):
    assert labels("ann/a", "bo/a") == ["ann", "bo"]
    assert [sample.label for sample in from_files(SampleFiles(tmp_path), 16000)] == [None, None]


def test_folders_label_text_unless_its_rows_have_labels(tmp_path, labels):
    for folder in ("neg", "pos"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.txt").write_text("a film\n")
    assert labels() == ["neg", "pos"]
    (tmp_path / "pos/b.csv").write_text("text,label\na film,1\n")
    assert labels() == [None, None, "1"]
