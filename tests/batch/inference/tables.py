"""Tables of made-up sentences, and runs that can be stopped midway."""

import csv
import random
import subprocess
import sys

from tests.runtime.tasks.tiny_models import WORDS


def sentences(count):
    chance = random.Random(count)
    return [" ".join(chance.choices(WORDS, k=chance.randint(2, 20))) for _ in range(count)]


def write_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def numbered_table(path, count):
    return write_csv(path, [("id", "text"), *enumerate(sentences(count))])


def start_run(*arguments):
    """Its stderr has a line of progress for every chunk."""
    code = "from modelport.batch.inference import job; job._PROGRESS_SECONDS = 0; import modelport.cli as c; c.main()"
    line = [sys.executable, "-c", code, "run", *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_a_chunk(run):
    assert any("a second" in line for line in run.stderr)
