import json
import os
import subprocess
import sys

import pytest

from modelport.cli.inputs import check_texts
from modelport.cli.output import print_json
from modelport.runtime.core.errors import InputError

READ = """
from modelport.cli.inputs import with_stdin
print(ascii(list(with_stdin(["-", "last"]))))
"""


def read(data):
    return subprocess.run([sys.executable, "-c", READ], input=data, capture_output=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_stdin_gives_the_same_lines_however_it_was_saved(encoding):
    done = read("one\rdéjà vu\r\n\r\n\ufeff雨\nend".encode(encoding))
    assert done.stdout.decode().strip() == ascii(["one", "déjà vu", "雨", "end", "last"])


@pytest.mark.parametrize("data", [b"PK\x03\x04\x00\x00", "cut".encode("utf-16")[:-1]])
def test_stdin_that_is_no_text_is_refused(data):
    assert b"stdin is not text" in read(data).stderr


def test_a_path_is_not_taken_for_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.csv").touch()
    (tmp_path / "tests").mkdir()
    check_texts(["tests", "example.com", "and/or", ".", "/", "-", "long. " * 999, "a\0.b"])
    for path in ("x.csv", "tests/", str(tmp_path)):
        with pytest.raises(InputError, match="is a path, and this model takes text"):
            check_texts(["fine", path])


def test_an_output_of_another_format_is_refused(tmp_path):
    command = [sys.executable, "-m", "modelport", "run", "out", "--samples", "x.csv", "-o", "x.parquet"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "Name it x.npz" in done.stderr


def test_json_keeps_a_file_name_that_is_not_utf8(capsysbinary):
    print_json({"input": os.fsdecode(b"caf\xe9.png")})
    assert os.fsencode(json.loads(capsysbinary.readouterr().out.decode())["input"]) == b"caf\xe9.png"
