"""Each task gives what its pipeline gives, on inputs that its set-up never saw."""

import itertools

import numpy as np
import pytest
import torch
import transformers

import modelport
from modelport.build.reference.task.settle import is_same_answer
from modelport.runtime.tasks.kinds import classify, transcribe
from tests.runtime.tasks.tiny_models import SIZES, TEXTS, WORDS, Settled, audio, bert, image, saved, tokenizer

pytestmark = pytest.mark.slow

WAVE = SIZES | {
    "conv_dim": (8, 8),
    "conv_stride": (5, 4),
    "conv_kernel": (10, 8),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "initializer_range": 0.5,
}


def assert_alike(ours, theirs, margin=1e-4):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, list):
        assert len(ours) == len(theirs)
        for own, other in zip(ours, theirs, strict=True):
            assert_alike(own, other, margin)
    else:
        assert ours == (pytest.approx(theirs, abs=margin) if isinstance(theirs, float | np.floating) else theirs)


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_texts_and_pairs_are_classified(tmp_path, problem):
    folder = bert(tmp_path / "model", transformers.BertForSequenceClassification, "xyz", problem_type=problem)
    ours, pipeline = Settled(folder), transformers.pipeline("text-classification", str(folder))
    assert_alike(ours(TEXTS), pipeline(TEXTS))
    assert_alike(ours(TEXTS, top_k=2), pipeline(TEXTS, top_k=2))
    assert_alike(ours([tuple(TEXTS[:2])]), pipeline([{"text": TEXTS[0], "text_pair": TEXTS[1]}]))
    (long,) = ours.predictor.answers(["good film " * 40], {})
    assert long.note == "was cut to the model's limit of 48 tokens"
    assert_alike(long.value, pipeline("good film " * 40, truncation=True)[0])


@pytest.mark.parametrize("options", [{}, {"multi_label": True, "hypothesis_template": "a {} one"}])
def test_a_model_of_entailment_takes_labels_that_it_never_saw(tmp_path, options):
    labels = ["contradiction", "neutral", "entailment"]
    folder = bert(tmp_path / "model", transformers.BertForSequenceClassification, labels)
    options = options | {"candidate_labels": ["good", "bad", "short"]}
    wanted = transformers.pipeline("zero-shot-classification", str(folder))(TEXTS, **options)
    assert_alike(Settled(folder)(TEXTS, **options), wanted)


def test_pairs_are_ranked_as_by_a_cross_encoder(tmp_path):
    from sentence_transformers import CrossEncoder

    ours = Settled(folder := bert(tmp_path / "model", transformers.BertForSequenceClassification, ["score"]))
    pairs = [("who made the film ?", text) for text in (*TEXTS, "good " * 90)]
    assert ours.record.name == "rerank"
    np.testing.assert_allclose(ours(pairs), CrossEncoder(str(folder)).predict(pairs), atol=1e-5)
    with pytest.raises(modelport.InputError, match="takes pairs"):
        ours(["one text"])


def test_entities_are_grouped_and_a_long_text_is_read_to_its_end(tmp_path):
    folder = bert(
        tmp_path / "model", transformers.BertForTokenClassification, ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    )
    ours, pipeline = Settled(folder), transformers.pipeline("ner", str(folder), aggregation_strategy="simple")
    wanted = pipeline(TEXTS)
    assert sum(map(len, wanted)) > 5
    assert_alike(ours(TEXTS), wanted)
    (found,) = ours([text := " ".join(np.random.default_rng(0).choice(WORDS[:12], 300))])
    assert found[-1]["end"] > 0.9 * len(text)
    assert all(first["end"] <= second["start"] for first, second in itertools.pairwise(found))
    assert [each["word"] for each in found] == [text[each["start"] : each["end"]] for each in found]


def test_an_answer_is_the_likeliest_span_and_is_found_far_into_a_context(tmp_path):
    ours = Settled(folder := bert(tmp_path / "model", transformers.BertForQuestionAnswering))
    model = transformers.BertForQuestionAnswering.from_pretrained(folder)
    question, context = "who made the film ?", "ada made one good short film in london"
    with torch.no_grad():
        outputs = model(**tokenizer()(question, context, return_tensors="pt"))
    starts, ends = (each[0, [0, *range(7, 15)]].softmax(0)[1:] for each in outputs.values())
    probabilities = (starts[:, None] * ends).triu()
    first, last = divmod(int(probabilities.argmax()), 8)
    (got,) = ours([(question, context)])
    assert got["answer"] == " ".join(context.split()[first : last + 1]) == context[got["start"] : got["end"]]
    assert got["score"] == pytest.approx(float(probabilities.max()), abs=1e-5)
    (spans,) = ours([(question, "bad " * 200 + context)], top_k=200)
    assert any(span["start"] >= 800 for span in spans)
    with pytest.raises(modelport.InputError, match="A question has 40 tokens"):
        ours([("bad " * 40, context)])


@pytest.mark.parametrize(
    "processor",
    [
        lambda: transformers.ViTImageProcessor(size=32),
        lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8),
        lambda: transformers.BitImageProcessor(size={"shortest_edge": 37}, crop_size=32),
    ],
)
def test_images_are_prepared_and_classified(tmp_path, processor):
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_labels=7, initializer_range=0.2, **SIZES)
    ours = Settled(folder := saved(tmp_path / "model", transformers.ViTForImageClassification, config, processor()))
    assert ours.record.picture and not ours.warnings
    image(1, 90, 41).convert("L").save(tmp_path / "grey.png")
    images = [image(0), str(tmp_path / "grey.png")]
    assert_alike(ours(images), transformers.pipeline("image-classification", str(folder))(images), 2e-3)
    assert ours([np.asarray(images[0])]) == ours(images[:1])


def test_a_processor_that_cannot_be_matched_is_kept_and_named(tmp_path):
    config = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.2, **SIZES)
    processor = transformers.DonutImageProcessor(size={"height": 32, "width": 32})  # It pads to a square.
    ours = Settled(folder := saved(tmp_path / "model", transformers.ViTForImageClassification, config, processor))
    assert ours.record.picture is None and "DonutImageProcessor" in ours.warnings[0]
    assert_alike(ours([image(0)]), transformers.pipeline("image-classification", str(folder))([image(0)]))


def test_an_image_is_embedded_by_its_pooled_output(tmp_path):
    config = transformers.Dinov2Config(image_size=32, patch_size=8, **SIZES)
    folder = saved(tmp_path / "model", transformers.Dinov2Model, config, transformers.ViTImageProcessor(size=32))
    wanted = transformers.pipeline("image-feature-extraction", str(folder))(image(0), pool=True)
    np.testing.assert_allclose(Settled(folder)([image(0)]), wanted, atol=1e-2)


def test_an_image_is_segmented(tmp_path):
    sizes = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 8], "patch_sizes": [7, 3], "strides": [4, 2]}
    sizes |= {"num_attention_heads": [1, 1], "mlp_ratios": [1, 1], "decoder_hidden_size": 8, "initializer_range": 0.5}
    config = transformers.SegformerConfig(num_encoder_blocks=2, num_labels=4, **sizes)
    processor = transformers.SegformerImageProcessor(size={"height": 32, "width": 32})
    folder = saved(tmp_path / "model", transformers.SegformerForSemanticSegmentation, config, processor)
    (ours,), theirs = (
        Settled(folder)([image(3)]),
        transformers.pipeline("image-segmentation", str(folder))(image(3)),
    )
    assert len(theirs) > 1 and [each["label"] for each in ours] == [each["label"] for each in theirs]
    for own, other in zip(ours, theirs, strict=True):
        assert np.mean(np.asarray(own["mask"]) != np.asarray(other["mask"])) < 0.005


def test_audio_is_classified(tmp_path):
    config, processor = transformers.Wav2Vec2Config(num_labels=3, **WAVE), transformers.Wav2Vec2FeatureExtractor()
    folder = saved(tmp_path / "model", transformers.Wav2Vec2ForSequenceClassification, config, processor)
    clips = [audio(0), audio(1, 0.25), audio(2)]
    assert_alike(Settled(folder)(clips), transformers.pipeline("audio-classification", str(folder))(clips))


def test_speech_is_spelt_and_a_long_recording_is_transcribed_in_windows(tmp_path, monkeypatch):
    (tmp_path / "vocab.json").write_text('{"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "|": 4, "A": 5, "B": 6}')
    parts = transformers.Wav2Vec2FeatureExtractor(), transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")
    config = transformers.Wav2Vec2Config(vocab_size=7, **WAVE)
    folder = saved(tmp_path / "model", transformers.Wav2Vec2ForCTC, config, transformers.Wav2Vec2Processor(*parts))
    ours, clips = Settled(folder), [audio(0, 0.1), audio(1, 0.05)]
    assert ours(clips) == transformers.pipeline("automatic-speech-recognition", str(folder))(clips)
    (whole,) = ours([audio(2, 4)])
    for name, seconds in (("_WHOLE_SECONDS", 3), ("_WINDOW_SECONDS", 3), ("_MARGIN_SECONDS", 1)):
        monkeypatch.setattr(transcribe, name, seconds)
    (in_windows,) = ours([audio(2, 4)])
    assert in_windows != whole and len(in_windows["text"]) == pytest.approx(len(whole["text"]), rel=0.1)


def test_a_task_whose_answers_are_not_the_pipelines_is_left_out_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(classify, "squashed", lambda logits, squash: 2 * logits)
    unasked = Settled(bert(tmp_path / "one", transformers.BertForSequenceClassification))
    assert unasked.record is None and "not those of the text-classification pipeline" in unasked.warnings[0]
    with pytest.raises(modelport.InputError, match="not those of"):
        Settled(bert(tmp_path / "two", transformers.BertForSequenceClassification), task="text-classification")


@pytest.mark.parametrize(
    ("task", "message"), [("summary", "Choose from embed"), ("entities", "needs logits with 3 axes")]
)
def test_a_task_that_does_not_fit_is_refused(tmp_path, task, message):
    with pytest.raises(modelport.InputError, match=message):
        Settled(bert(tmp_path / "model", transformers.BertForSequenceClassification), task=task)


def test_answers_differ_by_a_label_a_score_or_more_than_a_pixel():
    found = {"label": "cat", "score": 0.9, "box": {"xmin": 5}}
    assert is_same_answer([found], [found | {"box": {"xmin": 6}, "score": 0.9001}])
    for change in ({"label": "dog"}, {"score": 0.89}, {"box": {"xmin": 7}}):
        assert not is_same_answer([found], [found | change])
    assert not is_same_answer([found], [found, found])
