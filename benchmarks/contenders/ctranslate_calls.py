"""Call a model that `ctranslate.py` converted, with the source's inputs and outputs."""

import json

import ctranslate2
import numpy as np

view = ctranslate2.StorageView.from_array


def open_converted(folder, threads):
    subject = json.loads((folder / "subject.json").read_text())
    if subject["entry"] == "encoder":
        whisper = ctranslate2.models.Whisper(str(folder), intra_threads=threads)
        return lambda inputs: {"last_hidden_state": np.array(whisper.encode(view(inputs["input_features"])))}
    if subject["task"] == "automatic-speech-recognition":
        wav2vec2 = ctranslate2.models.Wav2Vec2(str(folder), intra_threads=threads)
        return lambda inputs: {"logits": np.array(wav2vec2.encode(view(inputs["input_values"][:, None])))}
    encoder = ctranslate2.Encoder(str(folder), intra_threads=threads)
    head = dict(np.load(folder / "head.npz")) if (folder / "head.npz").exists() else None

    def encode(inputs):
        lengths = inputs["attention_mask"].sum(1).astype(np.int32)
        output = encoder.forward_batch(view(inputs["input_ids"].astype(np.int32)), view(lengths))
        hidden = np.array(output.last_hidden_state)
        if head is None:
            return {"last_hidden_state": hidden}
        if subject["task"] == "token-classification":
            return {"logits": np.einsum("bti,oi->bto", hidden, head["classifier.weight"]) + head["classifier.bias"]}
        if "pre_classifier.weight" in head:
            pooled = np.maximum(
                np.einsum("bi,oi->bo", hidden[:, 0], head["pre_classifier.weight"]) + head["pre_classifier.bias"], 0
            )
        else:
            pooled = np.array(output.pooler_output)
        return {"logits": np.einsum("bi,oi->bo", pooled, head["classifier.weight"]) + head["classifier.bias"]}

    return encode
