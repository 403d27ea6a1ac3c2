"""2,000 sentences to vectors, end to end: `predict` against sentence-transformers' backends and fastembed.

python benchmarks/sentences.py DATA BUNDLE [--model NAME]
"""

import argparse
import contextlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from neighbours import TARGET as LEAST_KEPT
from neighbours import read_sentences, share_kept
from peers import PEERS, environment

from modelport.runtime.core.gate import Gate

COUNT, ROUNDS, TARGET = 2000, 2, 1.5
SCRIPT = Path(__file__).parent / "contenders/embedders.py"
LIBRARY = "sentence-transformers==5.1.2"  # The last that works with Optimum's transformers.
ENVIRONMENTS = {
    "onnx": ("optimum_onnx", [*PEERS["Optimum ONNX"][1], LIBRARY, "fastembed"]),
    "openvino": ("optimum_intel", [*PEERS["Optimum Intel"][1], LIBRARY]),
}
WAYS = ("torch", "modelport", "onnx", "onnx O3", "onnx avx2", "onnx avx512_vnni", "openvino", "openvino int8")
WAYS += ("fastembed 256", "fastembed 16")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with sst2/dev.tsv")
    parser.add_argument("bundle", type=Path, help="what `modelport optimize` made of the model")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"))
    parser.add_argument("--threads", type=int, default=2)
    return parser.parse_args()


def sentences_of(data):
    """The table has too few, so the halves of its sentences make up the number."""
    whole = [sentence.split() for sentence in read_sentences(data)]
    halves = [half for words in whole for half in (words[: len(words) // 2], words[len(words) // 2 :])]
    texts = list(dict.fromkeys(" ".join(words) for words in whole + halves if words))[:COUNT]
    return np.random.default_rng(0).permutation(texts).tolist()


def start(way, arguments, work, stack):
    python, backend = sys.executable, way.split()[0].replace("fastembed", "onnx")
    if backend in ENVIRONMENTS:
        name, packages = ENVIRONMENTS[backend]
        python = environment(arguments.work.resolve() / "environments" / name, packages)
    (folder := work / way).mkdir(exist_ok=True)
    model = arguments.bundle if way == "modelport" else arguments.model
    line = [python, SCRIPT, way, model, work / "texts.json", folder, str(arguments.threads)]
    log = stack.enter_context((folder / "log.txt").open("w"))
    return stack.enter_context(subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log))


def seconds_of(process):
    process.stdin.write(b"\n")
    process.stdin.flush()
    return float(process.stdout.readline() or "nan")


def fidelity(vectors, wanted):
    snr = 10 * np.log10(np.square(wanted).sum() / max(np.square(vectors - wanted).sum(), 1e-17))
    return snr, share_kept(wanted, vectors)


def main(arguments):
    work, texts = arguments.work.resolve() / "sentences", sentences_of(arguments.data)
    (work / "calibration").mkdir(parents=True, exist_ok=True)
    (work / "texts.json").write_text(json.dumps(texts), "utf-8")
    (work / "calibration/train.json").write_text(json.dumps([{"text": text} for text in texts[:300]]), "utf-8")
    with contextlib.ExitStack() as stack:
        running, times = {}, {}
        for way in WAYS:
            running[way] = start(way, arguments, work, stack)
            times[way] = seconds_of(running[way])
        ran = [way for way in WAYS if not np.isnan(times[way])]
        for way in sorted(ran, key=times.get)[:5] * ROUNDS:
            times[way] = min(times[way], seconds_of(running[way]))
    print(f"| way | seconds | SNR | neighbours kept | passes |\n{'|---' * 5}|")
    passing = []
    for way in ran:
        snr, kept = fidelity(*(np.load(work / each / "vectors.npy") for each in (way, "torch")))
        passes = snr >= Gate().min_snr and kept >= LEAST_KEPT
        passing += [way] * int(passes)
        print(f"| {way} | {times[way]:.2f} | {snr:.1f} dB | {kept:.1%} | {'yes' if passes else 'no'} |")
    for way in set(WAYS) - set(ran):
        print(f"{way} did not run: see {work / way / 'log.txt'}")
    best = min((way for way in passing if way != "modelport"), key=times.get)
    print(f"{times[best] / times['modelport']:.2f}× the best that passes, {best}; target {TARGET}×")


if __name__ == "__main__":
    main(parse_arguments())
