"""Generated tokens as text, with a tokenizer that falls back to bytes and a model that says what it is told to."""

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.generation.generator import DecoderEntry, TokenGenerator
from modelport.runtime.tasks.predictor import TaskPredictor
from modelport.runtime.tasks.record import TaskRecord, TextPreprocessing

SIGNATURE = Signature((TensorSpec("input_ids", "int64", ("batch", "length")),), (), {"batch": Axis(), "length": Axis()})
TOKENS = [*(f"<0x{number:02X}>" for number in range(256)), *"▁HiByeYZ!", "</s>"]


def saying(folder, prompt, answer):
    """A predictor whose model continues `prompt` with `answer`, which is a text or tokens."""
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(TOKENS)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["</s>"])
    (folder / "processor").mkdir()
    tokenizer.save(str(folder / "processor/tokenizer.json"))
    ids = tokenizer.encode(prompt + answer).ids if isinstance(answer, str) else tokenizer.encode(prompt).ids + answer
    script = np.eye(len(TOKENS), dtype=np.float32)[[*ids[1:], len(TOKENS) - 1]]
    decoder = DecoderEntry(lambda inputs: {"logits": script[None, : inputs["input_ids"].shape[1]]}, SIGNATURE)
    rules = {"prompt": [], "stop": [len(TOKENS) - 1], "pad": 0, "max_length": 99}
    record = TaskRecord("generate", "text", ("tokens",), "input_ids", text=TextPreprocessing())
    return TaskPredictor(record, folder, SIGNATURE, dict, None, TokenGenerator({"decoding": rules}, decoder))


def predicted(predictor, prompt, **options):
    return predictor.answers([prompt], {"return_full_text": False} | options)[0].value[0]["generated_text"]


@pytest.mark.parametrize("prompt", ["Hi", "Hi 魑魅", "😊\n"])
@pytest.mark.parametrize("answer", ["Hi! 😊\n\nBye", "魑魅魍魎", " é😊😊 Bye"])
def test_byte_fallback_text_comes_whole_and_a_character_at_a_time(tmp_path, prompt, answer):
    predictor = saying(tmp_path, prompt, answer)
    assert list(filter(None, predictor.reply(prompt, {}))) == list(answer)
    assert predicted(predictor, prompt) == answer


def test_bytes_that_are_no_character_spoil_only_themselves(tmp_path):
    predictor = saying(tmp_path, "Hi", [*"😊".encode(), 0xFF, TOKENS.index("!"), *"魑".encode(), 0xE9])
    assert "".join(predictor.reply("Hi", {})) == "😊\ufffd!魑\ufffd"


def test_a_prompt_that_ends_in_a_broken_character_is_not_repeated(tmp_path):
    predictor = saying(tmp_path, "Hi \ufffd", "Bye!")
    assert "".join(predictor.reply("Hi \ufffd", {})) == "Bye!"


@pytest.mark.parametrize(("stop", "before"), [("魍", "魑魅"), ("\n", "魑魅魍魎😊"), ("魎😊", "魑魅魍")])
def test_a_stop_string_is_found_within_a_run_of_bytes(tmp_path, stop, before):
    predictor = saying(tmp_path, "Hi", "魑魅魍魎😊\nBye")
    assert "".join(predictor.reply("Hi", {"stop_strings": stop})) == before
    assert predicted(predictor, "Hi", stop_strings=stop) == before + stop


def test_a_replys_stop_string_cannot_begin_in_the_prompt(tmp_path):
    predictor = saying(tmp_path, "Hi\n", "YZ\nYe")
    assert "".join(predictor.reply("Hi\n", {"stop_strings": "\nY"})) == "YZ"
    assert predicted(predictor, "Hi\n", stop_strings="\nY") == "Y"  # As transformers' generate() does.
