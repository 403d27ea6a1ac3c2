"""One way from sentences to vectors. For each line on stdin it embeds them all, saves them, and prints the seconds.

python embedders.py WAY MODEL TEXTS.json FOLDER THREADS
"""

import json
import sys
import time
from pathlib import Path

import numpy as np


def with_modelport(way, model, folder, threads):
    import modelport

    return modelport.load(model, threads=threads).predict


def with_fastembed(way, model, folder, threads):
    """It is given the graph that sentence-transformers exported, since its own list may lack the model."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    saved = folder.parent / "onnx"
    width = json.loads((saved / "config.json").read_text())["hidden_size"]
    TextEmbedding.add_custom_model("own/model", PoolingType.MEAN, True, ModelSource(hf=model), width)
    embedder = TextEmbedding("own/model", threads=threads, specific_model_path=str(saved))
    batch = int(way.split()[-1])
    return lambda texts: np.array(list(embedder.embed(texts, batch_size=batch)))


def with_sentence_transformers(way, model, folder, threads):
    import sentence_transformers as library
    import torch

    torch.set_num_threads(threads)
    backend, _, variant = way.partition(" ")
    options = {} if backend == "torch" else {"model_kwargs": {"export": True}}
    embedder = library.SentenceTransformer(model, device="cpu", backend=backend, **options)
    embedder.save_pretrained(str(folder))
    if not variant:
        return embedder.encode
    if variant == "O3":
        library.export_optimized_onnx_model(embedder, variant, str(folder), file_suffix="made")
    elif backend == "onnx":
        library.export_dynamic_quantized_onnx_model(embedder, variant, str(folder), file_suffix="made")
    else:
        from optimum.intel import OVQuantizationConfig

        table = folder.parent / "calibration"
        data = {"dataset_name": str(table), "dataset_config_name": "default", "dataset_split": "train"}
        library.export_static_quantized_openvino_model(
            embedder, OVQuantizationConfig(), str(folder), **data, column_name="text", file_suffix="made"
        )
    made = next(path for path in folder.rglob("*_made.*") if path.suffix != ".bin")
    options = {"file_name": str(made.relative_to(folder))}
    return library.SentenceTransformer(str(folder), device="cpu", backend=backend, model_kwargs=options).encode


def main(way, model, texts, folder, threads):
    kinds = {"modelport": with_modelport, "fastembed": with_fastembed}
    results, sys.stdout = sys.stdout, sys.stderr
    embed = kinds.get(way.split()[0], with_sentence_transformers)(way, model, Path(folder), int(threads))
    sentences = json.loads(Path(texts).read_text("utf-8"))
    embed(sentences[:64])
    for _ in sys.stdin:
        started = time.perf_counter()
        vectors = embed(sentences)
        seconds = time.perf_counter() - started
        np.save(Path(folder, "vectors.npy"), vectors)
        print(seconds, file=results, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
