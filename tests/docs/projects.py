"""The files that a page takes its reader to have. A folder with a hub model's name takes the place of its download."""

import numpy as np
import onnx
import soundfile
import torch
import transformers

import modelport
from tests.backends.huggingface import vision_language_families
from tests.backends.huggingface.families import save_chat_model, save_whisper
from tests.build.samples.test_audio import record
from tests.driving import ROOT, write_model
from tests.latency.test_paddleslim import TEXT as LATENCY_TABLE
from tests.recipes.test_speech_recipes import MODEL as WAVE_MODEL
from tests.recipes.test_speech_recipes import vocabulary
from tests.runtime.tasks.detectors import Yolo, photo, save_with_metadata
from tests.runtime.tasks.tiny_models import TEXTS, bert, image
from tests.tiny_onnx import convolutional, linear

MY_PROJECT = """
    class Classifier(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.front, self.head = nn.Conv1d(1, width, 16, 160), nn.Linear(width, 3)

        def forward(self, audio):
            return {"logits": self.head(self.front(audio[:, None]).relu().mean(2))}

    def load_clips(count):
        return [(0.1 * torch.randn(1, 4000 + 160 * (number % 3)), number % 3) for number in range(count)]
"""
LINEAR_MODEL = """
    def get_model():
        return nn.Linear(4, 4).eval()

    def get_samples():
        return [torch.randn(2, 4)]
"""


def prepare(page, folder):
    (folder / "examples").symlink_to(ROOT / "examples")
    linear(folder / "model.onnx")
    (folder / "samples").mkdir()
    np.save(folder / "samples/x.npy", np.ones((2, 4), np.float32))
    if page.stem in PROJECTS:
        PROJECTS[page.stem](folder)


def write_noise(path, seconds=0.5, rate=16000):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.random.default_rng(len(path.name)).normal(0, 0.1, int(seconds * rate)), rate)


def sentiment_model(folder):
    (folder / "sentences.txt").write_text("\n".join(TEXTS))
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return bert(folder / name, transformers.BertForSequenceClassification)


def sentiment_bundle(folder):
    modelport.export(sentiment_model(folder), None, folder / "out/moods", budget=1)


def own_project(folder):
    exec(write_model(folder / "my_project.py", MY_PROJECT).read_text(), project := {})
    torch.save(project["Classifier"](64).state_dict(), folder / "best.pt")
    write_noise(folder / "clip.wav")


def generating_models(folder):
    save_chat_model(chat := folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    config = transformers.GenerationConfig.from_pretrained(chat)
    config.suppress_tokens = None  # JSON needs its spaces, and its end.
    config.save_pretrained(chat)
    save_whisper(folder / "openai/whisper-tiny")
    write_noise(folder / "clips/a.wav")
    write_noise(folder / "clips/bb.wav")
    write_noise(folder / "talk.mp3", 5, 44100)


def vision_language_model(folder):
    vision_language_families.save("idefics3", folder / "HuggingFaceTB/SmolVLM-256M-Instruct")
    (folder / "photos").mkdir()
    for number in (1, 2):
        image(number).save(folder / f"photos/{number}.jpg")


def table_files(folder):
    sentiment_bundle(folder)
    (folder / "reviews.csv").write_text("id,review\n1,a good film\n2,bad\n")


def detector_files(folder):
    save_with_metadata(Yolo("boxes last").eval(), folder / "best.onnx")
    source = "from tests.runtime.tasks.detectors import Yolo\n\ndef load_detector():\n    return Yolo('boxes last')"
    (folder / "my_project.py").write_text(f"import sys\nsys.path.append({str(ROOT)!r})\n{source}\n")
    (folder / "photos").mkdir()
    for number, name in enumerate(("street.jpg", "photos/a.jpg", "photos/b.jpg")):
        photo(number, 200, 300).save(folder / name)


def whisper_files(folder):
    save_whisper(folder / "openai/whisper-tiny")
    write_noise(folder / "clips/a.wav")
    write_noise(folder / "clips/bb.wav")
    record(folder / "talk.m4a", "aac")


def keras_model(folder):
    import keras

    keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]).save(folder / "model.keras")


def model_file(folder):
    write_model(folder / "model.py", LINEAR_MODEL)


def old_bundle(folder):
    """It has one thread and a detour, so that the new one is not slower by chance."""
    slower = linear(folder / "slower.onnx", detour=1)
    modelport.export(slower, None, folder / "out/old", budget=1, threads=1)


def latency_files(folder):
    (folder / "models").mkdir()
    onnx.save(convolutional(), folder / "model.onnx")
    onnx.save(convolutional(16), folder / "models/small.onnx")
    (folder / "table.txt").write_text(LATENCY_TABLE)


def recipe_files(folder):
    write_model(folder / "my_models.py", WAVE_MODEL.replace("class Wave", "class WaveClassifier"))
    vocabulary(folder / "vocabulary")
    model = 'def get_model():\n    return nn.Linear(4, 4), {"inputs": ["x"], "outputs": ["y"]}'
    write_model(folder / "model.py", model)
    loader = "import numpy\ndef get_dataloader_fn():\n    return lambda: [([0], {'x': numpy.ones((2, 4), 'f')}, {})]"
    (folder / "dataloader.py").write_text(loader)
    for name in ("train.yaml", "final.pt"):
        (folder / name).touch()


PROJECTS = {
    "README": sentiment_model,
    "hub-model": sentiment_model,
    "own-model": own_project,
    "server": sentiment_bundle,
    "generation": generating_models,
    "vision-language": vision_language_model,
    "tables": table_files,
    "detectors": detector_files,
    "transcripts": whisper_files,
    "sources": keras_model,
    "targets": model_file,
    "gpu": model_file,
    "batch": old_bundle,
    "retraining": old_bundle,
    "latency": latency_files,
    "recipes": recipe_files,
}
