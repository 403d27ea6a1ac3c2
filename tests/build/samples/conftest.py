import pytest

from modelport.build.samples.read import read_samples


@pytest.fixture
def read(tmp_path):
    """Saves a text file, and gives the text and the label of each of its samples."""

    def rows(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [(sample.data, sample.label) for sample in read_samples(tmp_path / name, **options)]

    return rows
