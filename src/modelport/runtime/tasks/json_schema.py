"""Generate only JSON that follows a schema, through llguidance."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError, first_line, require
from modelport.runtime.core.tensors import Array
from modelport.runtime.tasks.plain import json_bytes

# Given free white space, a small model can go on writing it for ever.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def open_vocabulary(tokenizer: Any, size: int | None, stops: Sequence[int]) -> Any:
    """llguidance's view of a tokenizer, which knows each token's bytes."""
    require("llguidance", "text", "Following a JSON schema, or giving logprobs,")
    from llguidance import LLTokenizer

    size = max(size or 0, tokenizer.get_vocab_size())
    try:
        return LLTokenizer(tokenizer.to_str(), size, list(stops) or None)
    except ValueError as error:
        raise InputError(
            f"This model's tokens cannot be read as bytes ({first_line(error, 120)}), so it gives no logprobs and "
            "follows no JSON schema. Leave those out."
        ) from None


class SchemaConstraint:
    """Rules out each token that could not lead to such JSON. `schema` is a dict, or a pydantic model."""

    def __init__(self, vocabulary: Any, schema: Any, rows: int) -> None:
        from llguidance import LLMatcher

        schema = _fields_only(schema.model_json_schema()) if hasattr(schema, "model_json_schema") else schema
        if not isinstance(schema, Mapping):
            raise InputError('json_schema must be a JSON schema, such as {"type": "object"}, or a pydantic model.')
        # The library's own keyword could tell it to pass over what it does not follow.
        own = {name: value for name, value in schema.items() if name != "x-guidance"}
        try:
            grammar = LLMatcher.grammar_from_json_schema(json_bytes(own).decode(), _LAYOUT)
        except ValueError as error:
            raise InputError(f"The JSON schema is not valid: {first_line(error, 200)}") from None
        first = LLMatcher(vocabulary, grammar, log_level=0)
        _check(first)
        self._matchers = [first, *(first.deep_copy() for _ in range(rows - 1))]

    def __call__(self, scores: Array, generated: Array, has_ended: Array) -> None:
        for row in np.flatnonzero(~has_ended):
            matcher = self._matchers[row]
            matcher.consume_tokens(generated[row, -1:].tolist())
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
            _check(matcher)
            np.putmask(scores[row], allowed[: scores.shape[1]] == 0, -np.inf)
            if scores[row].max() == -np.inf:
                raise InputError("The other options rule out every token that the JSON schema allows. Leave them out.")


def _fields_only(schema: dict[str, Any]) -> dict[str, Any]:
    """A pydantic model's schema allows other keys, which the model then drops. There is no use in generating them."""
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def _check(matcher: Any) -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0][:200]
        raise InputError(f"The JSON schema cannot be followed: {cause}. Simplify it.")
