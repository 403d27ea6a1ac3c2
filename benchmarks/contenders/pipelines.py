"""What a model's users get today, as JSON.

python pipelines.py KIND MODEL INPUTS OPTIONS
"""

import json
import sys

import numpy as np


def answers(kind, model, inputs, options):
    if kind in ("SentenceTransformer", "CrossEncoder"):
        import sentence_transformers

        loaded = getattr(sentence_transformers, kind)(model, device="cpu")
        return loaded.encode(inputs) if kind == "SentenceTransformer" else loaded.predict(inputs)
    import transformers

    pipeline = transformers.pipeline(kind, model, device="cpu")
    if kind == "question-answering":
        return [pipeline(question=question, context=context) for question, context in inputs]
    if kind == "automatic-speech-recognition":  # It would need ffmpeg to read the files.
        import soundfile

        inputs = [
            dict(zip(("raw", "sampling_rate"), soundfile.read(each, dtype="float32"), strict=True)) for each in inputs
        ]
    found = [pipeline(each, **options) for each in inputs]
    is_wrapped = kind in ("text-classification", "text2text-generation", "image-feature-extraction")
    return [each[0] for each in found] if is_wrapped else found


if __name__ == "__main__":
    kind, model, *given = sys.argv[1:]
    print(json.dumps(answers(kind, model, *map(json.loads, given)), default=lambda part: np.asarray(part).tolist()))
