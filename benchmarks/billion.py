"""The time and the memory that `optimize` takes for a language model of 1.1 billion random weights.

python benchmarks/billion.py [--precision int8|int4] [--work DIR]

Memory is that of all its processes together, without the pages of mapped files, which the system can drop.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "vocab_size": 32000}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 4}
BUILD = f"""import sys, numpy, torch, transformers
torch.manual_seed(0)
transformers.LlamaForCausalLM(transformers.LlamaConfig(**{SIZES | HEADS})).save_pretrained(sys.argv[1] + "/model")
for count in (9, 14):
    ids = numpy.random.default_rng(count).integers(3, 32000, (1, count))
    numpy.savez(f"{{sys.argv[1]}}/samples/{{count}}.npz", input_ids=ids, attention_mask=numpy.ones_like(ids))
"""


def held_bytes(root):
    total = 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


def main(folder, precision):
    if not (folder / "model").exists():
        (folder / "samples").mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-c", BUILD, folder], check=True)
    flags = ["--samples", folder / "samples", "-o", folder / "bundle", "--precision", precision, "--force", "--json"]
    with (folder / "report.json").open("w") as output:
        run, most = (
            psutil.Popen([sys.executable, "-m", "modelport", "optimize", folder / "model", *flags], stdout=output),
            0,
        )
        while run.poll() is None:
            most = max(most, held_bytes(run))
            time.sleep(0.25)
    report = json.loads((folder / "report.json").read_text())
    print(f"{report['seconds']:.0f} s, and at most {most / 1e9:.1f} GB")
    for each in (report["source"], *report["candidates"]):
        print({key: each.get(key) for key in ("name", "status", "size_bytes", "tokens_per_second", "generation")})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"))
    arguments = parser.parse_args()
    main(arguments.work / "billion", arguments.precision)
