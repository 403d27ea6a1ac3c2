"""The gate's long recording, and its long answer, with the source's own parts standing in for an artifact."""

import numpy as np
import pytest
import torch
import transformers

from modelport.backends.huggingface.reference_generator import PretrainedGenerator
from modelport.build.reference.continuations import ContinuationWriter
from modelport.build.reference.reference import Reference
from modelport.build.verify.generation import check_exact_generation, check_lossy_generation
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.signature import Signature, TensorSpec
from modelport.runtime.core.tensors import Case, write_case
from modelport.runtime.generation.generator import DecoderEntry, TokenGenerator
from tests.backends.huggingface.families import START, constants_of, save_whisper
from tests.runtime.tasks.test_transcripts import recording

pytestmark = pytest.mark.slow


def continuations_of(model, samples, folder):
    runs = []
    for number, inputs in enumerate(samples):
        write_case(path := folder / f"run-{number}.npz", Case(inputs))
        runs.append((number, type("Run", (), {"label": f"sample {number}", "path": path})))
    entry = type("Entry", (), {"name": "encoder"})
    reference = Reference("tiny", (entry,), constants_of(model), (), {}, tuple(runs))
    writer = ContinuationWriter(PretrainedGenerator(model, None), reference, True, folder)
    return writer.for_exact_gate().passages, writer.for_lossy_gate().passages


def generator_of(model, sample, change=lambda scores, inputs, tokens: scores):
    class Uncached:
        def __init__(self, fixed, rows):
            self._fixed, self._tokens = fixed, np.empty((rows, 0), np.int64)
            self.reorder = None

        @torch.no_grad()
        def __call__(self, inputs, count, kept):
            self._tokens = np.concatenate([self._tokens, inputs["tokens"]], 1)
            tensors = {name: torch.from_numpy(array) for name, array in self._fixed.items()}
            scores = model(**tensors, decoder_input_ids=torch.from_numpy(self._tokens)).logits[:, -1].numpy()
            return change(scores, self._fixed, self._tokens)

    specs = tuple(TensorSpec(name, array.dtype.name, array.shape) for name, array in sample.items())
    return TokenGenerator(constants_of(model), DecoderEntry(None, Signature(specs), Uncached), dict)


@pytest.fixture(scope="module", params=["as saved", "with a mask and no task"])
def whisper(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    model, processor = save_whisper(folder)
    is_other = request.param != "as saved"
    if is_other:
        model.generation_config.forced_decoder_ids = None
    options = {"sampling_rate": 16000, "return_tensors": "np", "return_attention_mask": is_other}
    samples = [dict(processor(recording(0.9, seed), **options)) for seed in range(3)]
    return model, samples[0], *continuations_of(model, samples, folder)


def verdicts(whisper, generator):
    exact = check_exact_generation(generator, whisper[2], Gate())
    return exact, check_lossy_generation(generator, (), whisper[3], Gate(), 0.005)


def test_a_sound_transcriber_keeps_all_of_the_long_recording(whisper):
    exact, lossy = verdicts(whisper, generator_of(*whisper[:2]))
    assert (exact.status, lossy.status, lossy.generation.long_form) == ("verified", "verified", 1)
    assert len([each for each in whisper[2] if each.seek is not None]) > 1


def test_a_fault_that_only_a_full_window_shows_is_rejected(whisper):
    def change(scores, inputs, tokens):
        is_full = np.ptp(inputs["input_features"][..., -60:], axis=-1).any()
        return scores * (0.5 if is_full else 1)

    generator = generator_of(*whisper[:2], change)
    clips = [each for each in whisper[2] if each.seek is None]
    assert check_exact_generation(generator, clips, Gate()).status == "verified"
    exact, lossy = verdicts(whisper, generator)
    assert (exact.status, lossy.status) == ("rejected", "rejected") and "of a long recording" in exact.reason


def test_a_decoder_is_tried_past_the_reach_of_its_relative_positions(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": START, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(relative_attention_max_distance=40, decoder_start_token_id=0, **sizes)
    model, sample = transformers.T5ForConditionalGeneration(config).eval(), {"input_ids": np.arange(3, 9)[None]}
    checks = continuations_of(model, [sample], tmp_path)[0]
    assert check_exact_generation(generator_of(model, sample), checks, Gate()).status == "verified"
    late = generator_of(model, sample, lambda scores, inputs, tokens: scores + (tokens.shape[1] > 40))
    assert "an answer of 52 tokens" in check_exact_generation(late, checks, Gate()).reason
