"""`modelport run --input` on a large table: its rate, its memory, and its rows after kills, on Ray and in dialects.

python benchmarks/tables.py DATA BUNDLE [--rows N] [--only rate|kills|ray|dialects ...]
"""

import argparse
import contextlib
import csv
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet

import modelport

TURN_SECONDS, TURN_ROWS = 10, 8192  # predict sorts that many by length.
DIALECTS = [("cp1252", ";", "\r\n"), ("utf-16", "\t", "\r\n"), ("utf-8-sig", "|", "\r")]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with sst2/")
    parser.add_argument("bundle", type=Path, help="of a model that takes one text")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--only", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks/tables"))
    return parser.parse_args()


def texts(arguments, count):
    """The start of one sentence and the end of another, so that few rows are alike."""
    lines = (arguments.data / "sst2/dev.tsv").read_text("utf-8").splitlines()[1:]
    words, chance = [line.split("\t")[0].split() for line in lines], random.Random(0)
    pairs = (chance.sample(words, 2) for _ in range(count))
    return [" ".join(first[: len(first) // 2 + 1] + second[len(second) // 2 :]) for first, second in pairs]


def table(arguments, count, encoding="utf-8", separator=",", end="\n"):
    path = arguments.work / f"{count}-{encoding}.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        rows = [("id", "text"), *enumerate(texts(arguments, count))]
        csv.writer(file, delimiter=separator, lineterminator=end).writerows(rows)
    return path


def start(arguments, source, name, *flags):
    line = [sys.executable, "-m", "modelport", "run", arguments.bundle, "--input", source, "--force", *flags]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*line, "-o", arguments.work / name], **pipes)


def finish(run, seconds=float("inf")):
    """Its peak memory in MB, sampled: the kernel's own figure would start from that of this process."""
    process, peak = psutil.Process(run.pid), 0
    end = time.perf_counter() + seconds
    os.set_blocking(run.stderr.fileno(), False)
    while run.poll() is None and time.perf_counter() < end:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, process.memory_info().rss)
        run.stderr.buffer.read()
        time.sleep(0.05)
    assert not run.returncode, f"{run.args} failed"
    return peak / 1e6


def wait_for_progress(run, lines):
    for _ in range(lines):
        assert any("a second" in line for line in run.stderr), "the run ended too soon: give more --rows"


def compared(arguments, name, count):
    """With a plain run's rows."""
    if not (plain := arguments.work / f"{count}.parquet").exists():
        finish(start(arguments, table(arguments, count), plain.name))
    is_same = pyarrow.parquet.read_table(arguments.work / name).equals(pyarrow.parquet.read_table(plain))
    return f"{count:,} rows, {'all the same' if is_same else 'DIFFERENT'}"


def rate(arguments):
    """The command's whole time counts. It takes turns with `predict`, on a loaded model and a list."""
    count, model = arguments.rows, modelport.load(arguments.bundle)
    small = finish(start(arguments, table(arguments, count // 10), f"{count // 10}.parquet"))
    given, source = texts(arguments, count), table(arguments, count)
    model.predict(given[:100])
    ours, own, large, turns = 0.0, 0.0, 0.0, 0
    run = start(arguments, source, f"{count}.parquet")
    while run.poll() is None:
        started = time.perf_counter()
        run.send_signal(signal.SIGCONT)
        large = max(large, finish(run, TURN_SECONDS))
        run.send_signal(signal.SIGSTOP)
        middle, first = time.perf_counter(), turns * TURN_ROWS % (count - TURN_ROWS)
        model.predict(given[first : first + TURN_ROWS])
        ours, own, turns = ours + middle - started, own + time.perf_counter() - middle, turns + 1
    speed, own_speed = count / ours, turns * TURN_ROWS / own
    print(f"rate: {speed:,.0f} rows a second, {speed / own_speed:.0%} of predict's {own_speed:,.0f}")
    print(f"memory: {large:.0f} MB for {count:,} rows, {large / small:.2f}× the {small:.0f} MB for a tenth")


def kills(arguments):
    source = table(arguments, arguments.rows)
    for lines in (1, 2, 3):
        with start(arguments, source, "killed.parquet") as run:
            wait_for_progress(run, lines)
            time.sleep(random.Random(lines).random())
            run.kill()
    finish(start(arguments, source, "killed.parquet"))
    print("killed three times:", compared(arguments, "killed.parquet", arguments.rows))


def ray(arguments):
    run = start(arguments, table(arguments, arguments.rows), "ray.parquet", "--ray", "local")
    wait_for_progress(run, 2)
    family = psutil.Process(run.pid).children(recursive=True)
    next(each for each in family if "AnswerChunks" in " ".join(each.cmdline())).kill()
    finish(run)
    print("on Ray, with a worker killed:", compared(arguments, "ray.parquet", arguments.rows))


def dialects(arguments):
    count = arguments.rows // 10
    for dialect in DIALECTS:
        finish(start(arguments, table(arguments, count, *dialect), "dialect.parquet"))
        print(f"{dialect}:", compared(arguments, "dialect.parquet", count))


PARTS = {part.__name__: part for part in (rate, kills, ray, dialects)}

if __name__ == "__main__":
    given = parse_arguments()
    given.work.mkdir(parents=True, exist_ok=True)
    for name in given.only:
        PARTS[name](given)
