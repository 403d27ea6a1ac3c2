"""A sentence-transformers bundle against `SentenceTransformer.encode`: its error, and the neighbours that it keeps.

python benchmarks/neighbours.py DATA BUNDLE [--model NAME]
"""

import argparse
import csv
import time
from pathlib import Path

import numpy as np

import modelport

NEAREST = 10
TARGET = 0.95


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with sst2/dev.tsv")
    parser.add_argument("bundle", type=Path, help="what `modelport optimize` made of the model")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    return parser.parse_args()


def nearest(vectors):
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = units @ units.T
    np.fill_diagonal(cosines, -np.inf)
    return np.argsort(-cosines, axis=1)[:, :NEAREST]


def share_kept(expected, got):
    pairs = zip(nearest(expected), nearest(got), strict=True)
    return np.mean([len({*theirs} & {*ours}) for theirs, ours in pairs]) / NEAREST


def read_sentences(data):
    with (data / "sst2/dev.tsv").open(newline="") as file:
        return [row["sentence"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]


def embed(model, tokenizer, texts, batch):
    names, found = model.entry("forward").signature.input_names, []
    for start in range(0, len(texts), batch):
        inputs = tokenizer(texts[start : start + batch], padding=True, truncation=True, return_tensors="np")
        found.append(model(**{name: inputs[name] for name in names})["sentence_embedding"])
    return np.concatenate(found)


def main(arguments):
    from sentence_transformers import SentenceTransformer
    from transformers import AutoTokenizer

    texts = read_sentences(arguments.data)
    expected = SentenceTransformer(arguments.model, device="cpu").encode(texts)
    print(f"| artifact | batch | largest error | neighbours kept; target {TARGET:.0%} | seconds |\n{'|---' * 5}|")
    winner = modelport.load(arguments.bundle)
    tokenizer = AutoTokenizer.from_pretrained(winner.assets["processor"])
    for name in sorted(folder.name for folder in arguments.bundle.glob("*-*")):
        for batch in (1, 32):
            model, started = modelport.load(arguments.bundle, name), time.perf_counter()
            got = embed(model, tokenizer, texts, batch)
            seconds = time.perf_counter() - started
            kept = share_kept(expected, got)
            print(f"| {name} | {batch} | {np.abs(got - expected).max():.1e} | {kept:.1%} | {seconds:.1f} |")


if __name__ == "__main__":
    main(parse_arguments())
