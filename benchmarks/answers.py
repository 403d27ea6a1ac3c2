"""A Hub model for each task: `predict`, installed without torch or transformers, against the model's own pipeline.

python benchmarks/answers.py DATA [--only WORD ...]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from peers import PEERS, environment

import modelport

TEXTS = [
    "Angela Merkel met engineers of Siemens in München, and later flew to New York.",
    "i can't say that i enjoyed it",
    "The striker's late goal won the cup for Porto!",
]
QUESTION = "Where did Angela Merkel meet the engineers?"
PAIRS = [[QUESTION, text] for text in (*TEXTS, " ".join([*TEXTS[1:] * 40, TEXTS[0], *TEXTS[1:] * 9]))]
PROMPTS = [f"translate English to German: {text}" for text in TEXTS]
LABELS = {"candidate_labels": ["politics", "sport", "feelings"]}
GREEDY = {"max_new_tokens": 40, "num_beams": 1, "do_sample": False, "clean_up_tokenization_spaces": False}
# The model, what its users call, the inputs or their folder, and the options of that call.
CASES = [
    ("sentence-transformers/all-mpnet-base-v2", "SentenceTransformer", TEXTS, {}),
    ("cross-encoder/ms-marco-MiniLM-L6-v2", "CrossEncoder", PAIRS, {}),
    ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification", TEXTS, {}),
    ("facebook/bart-large-mnli", "zero-shot-classification", TEXTS, LABELS),
    ("dslim/bert-base-NER", "ner", TEXTS, {"aggregation_strategy": "simple"}),
    ("distilbert/distilbert-base-cased-distilled-squad", "question-answering", PAIRS, {}),
    ("google-t5/t5-small", "text2text-generation", PROMPTS, GREEDY),
    ("microsoft/resnet-50", "image-classification", "images", {}),
    ("facebook/detr-resnet-50", "object-detection", "images", {}),
    ("facebook/dinov2-small", "image-feature-extraction", "images", {"pool": True}),
    ("facebook/wav2vec2-base-960h", "automatic-speech-recognition", "speech", {}),
    ("openai/whisper-tiny", "automatic-speech-recognition", "speech", {"generate_kwargs": {"num_beams": 1}}),
]
GONE_FROM_TRANSFORMERS_5 = ("question-answering", "text2text-generation")
PREDICT = """
import importlib.util, json, sys, modelport, numpy
assert not any(map(importlib.util.find_spec, ["torch", "transformers"]))
found = modelport.load(sys.argv[1]).predict(json.loads(sys.argv[2]), **json.loads(sys.argv[3]))
print(json.dumps(found, default=lambda part: numpy.asarray(part).tolist()))
"""


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with images/ and speech/")
    parser.add_argument("--only", nargs="+", default=[""], help="the models with one of these words in their names")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"))
    parser.add_argument("--python", default=sys.executable, help="builds and runs the sources; DETR's needs timm")
    return parser.parse_args()


def bare_environment(folder):
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    project = f"{Path(__file__).parents[1]}[text,vision,audio]"
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", project], check=True)
    return folder / "bin/python"


def json_from(*line):
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


def gaps(ours, theirs, key=""):
    """Each leaf's key, and its difference, which is infinite for unequal texts or shapes."""
    if isinstance(theirs, dict) and ours.keys() == theirs.keys():
        return [gap for name in theirs for gap in gaps(ours[name], theirs[name], name)]
    if isinstance(theirs, list) and len(ours) == len(theirs):
        return [gap for pair in zip(ours, theirs, strict=True) for gap in gaps(*pair, key)]
    return [(key, abs(ours - theirs) if isinstance(theirs, int | float) else 0 if ours == theirs else np.inf)]


def compare(model, kind, inputs, options, arguments, bare, old):
    if isinstance(inputs, str):
        inputs = sorted(str(path) for path in (arguments.data / inputs).iterdir() if path.suffix != ".csv")[:6]
    bundle, given = arguments.work / "answers" / model.partition("/")[2], json.dumps(inputs)
    report = modelport.export(f"hf:{model}", None, bundle, force=True, python=arguments.python)
    own = {name: options[name] for name in options.keys() & {"candidate_labels", "max_new_tokens"}}
    ours = json_from(bare, "-c", PREDICT, bundle, given, json.dumps(own))
    python = old if kind in GONE_FROM_TRANSFORMERS_5 else arguments.python
    theirs = json_from(
        python, Path(__file__).parent / "contenders/pipelines.py", kind, model, given, json.dumps(options)
    )
    print(f"{report.seconds:.0f} s", *report.warnings, str(ours)[:300], str(theirs)[:300], sep="\n", file=sys.stderr)
    largest = dict(sorted(gaps(ours, theirs), key=lambda gap: gap[1]))
    return ", ".join(f"{key} {gap:.2g}" for key, gap in largest.items() if gap) or "none"


def main(arguments):
    root = arguments.work.resolve() / "environments"
    bare, old = bare_environment(root / "bare"), environment(root / "optimum_onnx", PEERS["Optimum ONNX"][1])
    print(f"| model | reference | largest differences |\n{'|---' * 3}|")
    for case in CASES:
        if any(word in case[0] for word in arguments.only):
            try:
                found = compare(*case, arguments, bare, old)
            except (modelport.ModelportError, subprocess.CalledProcessError) as error:
                found = f"failed: {error}"
            print(f"| {case[0]} | {case[1]} | {found} |", flush=True)


if __name__ == "__main__":
    main(parse_arguments())
