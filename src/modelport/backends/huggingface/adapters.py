"""A PEFT adapter, merged into its base model."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from modelport.runtime.core.errors import InputError, first_line, require

_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
_HEADS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


def load_merged(name: str, load: Callable[..., tuple[Any, dict[str, Any]]]) -> tuple[Any, dict[str, Any], str]:
    """The model, what `load` says of the weights that neither checkpoint has, and the base's name."""
    require("peft", "hf", "A PEFT adapter")
    import peft

    try:
        config, weights = peft.PeftConfig.from_pretrained(name), peft.load_peft_weights(name, device="cpu")
    except Exception as error:
        raise InputError(f"Cannot read the adapter {name}: {first_line(error).rstrip('.')}. Copy it again.") from error
    base = config.base_model_name_or_path
    if not base:
        raise InputError(f'The adapter {name} names no base. Set "base_model_name_or_path" in adapter_config.json.')
    if config.is_prompt_learning:
        raise InputError(f"The adapter {name} is a learnt prompt, which cannot be merged. Build it in a model file.")
    kind = _CLASSES.get(str(getattr(config.task_type, "value", config.task_type)))
    # An adapter's config does not say how many labels it was trained for. Its head's weights do.
    labels = next((len(tensor) for key, tensor in weights.items() if key.endswith(_HEADS)), None)
    model, loading = load(
        f"{base}@{config.revision}" if config.revision else base, kind and getattr(transformers, kind), labels
    )
    try:
        with torch.no_grad():
            merged = peft.PeftModel.from_pretrained(model, name).merge_and_unload(safe_merge=True).eval()
    except Exception as error:
        raise InputError(
            f"Cannot merge the adapter {name} into {base}: {first_line(error).rstrip('.')}. Build it in a model file."
        ) from error
    saved = {key.removeprefix("base_model.model.") for key in weights}
    fresh = {*loading["missing_keys"], *(each[0] for each in loading["mismatched_keys"])} - saved
    return merged, {"missing_keys": fresh, "unexpected_keys": () if kind else loading["unexpected_keys"]}, base
