"""A packaged folder in a fresh environment: the size of its libraries, and the time from its start to its first answer.

python benchmarks/folder.py BUNDLE

BUNDLE takes text. Beside it, in alternating rounds, is `modelport serve` on the same bundle in this environment.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
import venv
from pathlib import Path

ROUNDS, MOST_MB, MOST_SECONDS = 7, 200, 1.0


def first_answer(python, bundle, cwd):
    started = time.perf_counter()
    command = [python, "-m", "modelport", "serve", bundle, "--port", "0"]
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, text=True) as server:
        address = server.stdout.readline().split()[-1]
        with urllib.request.urlopen(f"{address}/predict", json.dumps({"inputs": "A quiet film."}).encode()) as answer:
            answer.read()
        seconds = time.perf_counter() - started
        server.terminate()
    return seconds


def main(bundle):
    with tempfile.TemporaryDirectory() as work:
        app, python = Path(work, "app"), Path(work, "env/bin/python")
        subprocess.run([sys.executable, "-m", "modelport", "package", bundle, "--for", "folder", "-o", app], check=True)
        venv.create(python.parents[1])
        pip = [sys.executable, "-m", "pip", "--quiet", "--python", python]
        subprocess.run([*pip, "install", "--no-deps", "-r", app / "requirements.txt"], check=True)
        size = sum(path.stat().st_size for path in Path(work, "env/lib").rglob("*") if path.is_file())
        rounds = [
            (first_answer(python, "bundle", app), first_answer(sys.executable, bundle, work)) for _ in range(ROUNDS)
        ]
    folder, installed = map(statistics.median, zip(*rounds, strict=True))
    print(f"libraries: {size / 1e6:.0f} MB (target: at most {MOST_MB})")
    print(f"first answer: {folder:.2f} s (target: {MOST_SECONDS:g}), {folder / installed:.2f}× the installed command's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path, help="a bundle whose task takes text")
    main(parser.parse_args().bundle.resolve())
