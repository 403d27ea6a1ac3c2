"""Nothing of a Hugging Face model is dropped in silence. The models are small, with random weights."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
import transformers
from PIL import Image

import modelport
from modelport.backends.huggingface.source import open_pretrained
from modelport.build.core.request import SampleFiles, SourceRef
from modelport.build.reference.explore import Exploration
from modelport.build.reference.session import Session
from modelport.build.samples.read import Sample
from modelport.build.sources.source import Context
from modelport.runtime.core.gate import Gate
from tests.driving import command

pytestmark = pytest.mark.slow

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", "good", "bad", "film", "a", "short", "one"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def bert(folder, kind=transformers.BertModel, **options):
    torch.manual_seed(0)
    kind(transformers.BertConfig(vocab_size=len(WORDS), **SIZES), **options).save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def prepared(folder, samples=None):
    """The model and its samples, up to where probing would begin."""
    source = open_pretrained(folder, Context(threads=torch.get_num_threads()))
    session = Session(SourceRef(str(folder), samples=samples and SampleFiles(samples)), source, None)
    (work := folder.parent / "work").mkdir(exist_ok=True)
    entry = session.new_entry("forward", work, None)
    entry.store(session.samples("forward"), Gate(), lossy=False)
    return entry


def test_a_sentence_transformer_keeps_its_modules_its_prompt_and_its_length_limit(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(str(bert(tmp_path / "bert")), max_seq_length=8, do_lower_case=True)
    steps = [first, modules.Pooling(16, "max", include_prompt=False), modules.Dense(16, 6), modules.Normalize()]
    SentenceTransformer(modules=steps, prompts={"q": "query "}, default_prompt_name="q").save(str(tmp_path / "model"))
    (tmp_path / "one.txt").write_text("a good film")
    modelport.export(tmp_path / "model", tmp_path / "one.txt", tmp_path / "out", budget=1)
    texts = ["BAD film", "a short one a good one a bad one a good film"]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    results = json.loads(command("run", tmp_path / "out", "--samples", tmp_path / "texts.txt", "--json").stdout)
    assert list(results[0]["outputs"]) == ["last_hidden_state", "pooler_output", "sentence_embedding"]
    got = [each["outputs"]["sentence_embedding"][0] for each in results]
    np.testing.assert_allclose(got, SentenceTransformer(str(tmp_path / "model")).encode(texts), atol=1e-5)
    assert json.loads((tmp_path / "out/manifest.json").read_text())["format_version"] == 1


def test_a_sentence_transformer_needs_no_weights_for_the_head_that_its_config_names(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    steps = [modules.Transformer(str(bert(tmp_path / "bert"))), modules.Pooling(16)]
    SentenceTransformer(modules=steps).save(str(folder := tmp_path / "model"))
    edit_config(folder, architectures=["BertForMaskedLM"])
    assert list(prepared(folder).first.outputs) == ["last_hidden_state", "pooler_output", "sentence_embedding"]


def test_a_head_whose_class_is_unknown_is_refused_by_name(tmp_path):
    folder = bert(tmp_path / "model", transformers.BertForSequenceClassification)
    edit_config(folder, architectures=["MyClassifier"])
    with pytest.raises(modelport.InputError, match=r"MyClassifier.*without its head \(classifier.bias, classifier.w"):
        prepared(folder)


def test_weights_that_the_checkpoint_lacks_are_refused_only_if_an_output_needs_them(tmp_path):
    folder = bert(tmp_path / "model")
    edit_config(folder, architectures=["BertForTokenClassification"])
    with pytest.raises(modelport.InputError, match=r'lacks classifier.bias, classifier.weight, so the output "logits"'):
        prepared(folder)
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=8, patch_size=4, **SIZES)
    transformers.ViTForMaskedImageModeling(config).save_pretrained(folder := tmp_path / "masked")
    transformers.ViTImageProcessor(size=8).save_pretrained(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights["vit.embeddings.mask_token"]  # Only training uses it.
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert np.isfinite(prepared(folder).first.outputs["reconstruction"]).all()


def test_a_processor_that_does_not_load_is_a_warning_and_an_error_where_the_samples_need_it(tmp_path):
    folder = bert(tmp_path / "model")
    (folder / "tokenizer.json").write_text("{")
    np.savez(tmp_path / "call.npz", input_ids=np.array([[2, 6, 3]]))
    assert "tokenizer does not load" in prepared(folder, tmp_path / "call.npz").source.warnings[0]
    (tmp_path / "texts.txt").write_text("good film")
    with pytest.raises(modelport.InputError, match=r"tokenizer does not load: .* needs it"):
        prepared(folder, tmp_path / "texts.txt")


@pytest.mark.parametrize(("static", "shape"), [((), "pixel_values_2"), (("pixel_values:2",), 16)])
def test_an_axis_that_the_processor_can_vary_is_dynamic_though_the_samples_agree(tmp_path, static, shape):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained(folder := tmp_path / "model")
    transformers.BitImageProcessor(size={"shortest_edge": 16}, do_center_crop=False).save_pretrained(folder)
    Image.new("RGB", (40, 40), "red").save(tmp_path / "square.png")
    entry = prepared(folder, tmp_path / "square.png")
    reference = Exploration(entry, entry.folder, SourceRef(str(folder), static=static), real=True).run(Gate())
    assert reference.signature.inputs[0].shape == ("batch", 3, shape, "pixel_values_3")


def test_a_clip_whose_end_the_processor_drops_is_noticed(tmp_path):
    from modelport.build.encoders.processor import ProcessorEncoder
    from modelport.build.examine.inputs import read_inputs
    from modelport.runtime.bundle.manifest import EntryRecord
    from modelport.runtime.core.signature import Signature, TensorSpec

    encoder = ProcessorEncoder(transformers.WhisperFeatureExtractor())
    audio = np.random.default_rng(0).normal(0, 0.1, 16000 * 31).astype(np.float32)
    encoder.encode(Sample("whole", "audio", audio[: 16000 * 30]), ["input_features"], None)
    assert not encoder.cut_short
    soundfile.write(tmp_path / "talk.wav", audio, 16000)
    record = EntryRecord(Signature((TensorSpec("input_features", "float32", (1, 80, 3000)),)))
    bundle = SimpleNamespace(manifest=SimpleNamespace(entries={"encoder": record}, constants={}))
    with pytest.raises(modelport.InputError, match=r"only the start of talk.wav \(31.0 s\)"):
        list(read_inputs(bundle, "encoder", SampleFiles(tmp_path / "talk.wav"), encoder))
