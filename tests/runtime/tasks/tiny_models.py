"""Small Hugging Face folders with random weights, and their tasks set up without an export."""

import numpy as np
import torch
import transformers
from PIL import Image

from modelport.build.core.request import SourceRef
from modelport.build.reference.explore import Exploration
from modelport.build.reference.session import Session
from modelport.build.reference.task.settle import settle_task, write_task_assets
from modelport.build.sources.live import Live
from modelport.build.sources.open import open_source
from modelport.runtime.core.gate import Gate
from modelport.runtime.tasks.predictor import TaskPredictor

VOCABULARY = "a bad film good one short who made the this example is ada ##s ##ing in london paris . ? , 1 2 3"
WORDS = VOCABULARY.split()
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXTS = ["a good film", "Ada made films in London, and in Paris.", "bad", "this is the short one . " * 3]


def tokenizer(limit=48):
    vocabulary = {word: index for index, word in enumerate(SPECIAL + WORDS)}
    return transformers.BertTokenizer(vocab=vocabulary, model_max_length=limit)


def saved(folder, kind, config, *processors):
    torch.manual_seed(0)
    for part in (kind(config).eval(), *processors):
        part.save_pretrained(folder)
    return folder


def bert(folder, kind, labels=None, limit=48, **settings):
    """Its weights are large enough for the answers to depend on the text."""
    if labels:
        settings |= {"id2label": dict(enumerate(labels)), "label2id": {name: n for n, name in enumerate(labels)}}
    sizes = SIZES | {"vocab_size": len(SPECIAL + WORDS), "max_position_embeddings": limit, "initializer_range": 0.5}
    return saved(folder, kind, transformers.BertConfig(**sizes, **settings), tokenizer(limit))


def image(seed, height=45, width=70):
    cells = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.BILINEAR)


def audio(seed, seconds=0.4):
    return np.random.default_rng(seed).normal(0, 0.1, int(16000 * seconds)).astype(np.float32)


class Settled:
    """The source's own model behind the task that a bundle would hold."""

    def __init__(self, folder, work=None, model=None, given=None, **options):
        ref = SourceRef(folder and str(folder), **options)
        self.source = source = open_source(ref, Live(model), torch.get_num_threads(), False)
        session, work = Session(ref, source, given), work or folder.parent / f"{folder.name}-work"
        (assets := work / "assets").mkdir(parents=True)
        entry = session.new_entry("forward", work, None)
        entry.store(session.samples("forward"), Gate(), lossy=False)
        signature = Exploration(entry, entry.folder, ref, real=False).run(Gate()).signature
        settled = settle_task(session, {"forward": signature}, work)
        self.record, self.warnings = settled.record, settled.warnings
        if self.record:
            for name, write in source.assets.items():
                write(assets / name)
            write_task_assets(source, self.record, assets)
            self.predictor = TaskPredictor(self.record, assets, signature, source.entries["forward"])

    def __call__(self, items, **options):
        return [each.value for each in self.predictor.answers(items, options)]
