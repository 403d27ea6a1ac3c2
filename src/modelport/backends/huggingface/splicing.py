"""A vision-language model's language model, which is given the features of its images."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from modelport.runtime.generation.rules import IMAGE_EMBEDS, LOGITS, POSITIONS, ROPE_DELTAS


class SplicedLanguageModel(torch.nn.Module):
    """An image token whose `image_embeds` are all zeros keeps its own embedding, as one that is generated does.

    `token_types` names the model's input that tells images from text, if its attention has to be told. With DeepStack,
    `image_embeds` are several times as wide as an embedding, and each further part is added to one layer's output.
    """

    def __init__(self, model: Any, width: int) -> None:
        super().__init__()
        self.model, self.config, self.training = model, model.config, False
        self.token_types: str | None = None
        self._levels = width // model.get_input_embeddings().embedding_dim

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, image_embeds: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        return self._scores(input_ids, attention_mask, {IMAGE_EMBEDS: image_embeds})

    def _scores(
        self, ids: torch.Tensor, mask: torch.Tensor, images: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        with self.splicing(ids, mask, images) as spliced:
            return {LOGITS: self.model(**spliced, attention_mask=mask, use_cache=False).logits}

    @contextlib.contextmanager
    def splicing(
        self, ids: torch.Tensor, mask: torch.Tensor, images: dict[str, torch.Tensor], positions: Any = None
    ) -> Iterator[dict[str, torch.Tensor]]:
        """Yields what the model is given in place of these ids, which are the last positions of the mask."""
        features = images[IMAGE_EMBEDS]
        is_image = (ids == self.config.image_token_id).unsqueeze(-1) & (features != 0).any(-1, keepdim=True)
        features, *deeper = features.chunk(self._levels, -1) if self._levels > 1 else [features]
        spliced = {"inputs_embeds": torch.where(is_image, features, self.model.get_input_embeddings()(ids))}
        if self.token_types:
            seen = torch.zeros_like(mask[:, ids.shape[1] :])
            spliced[self.token_types] = torch.cat([seen, is_image[..., 0].to(mask.dtype)], 1)
        if ROPE_DELTAS in images:
            counted = torch.arange(ids.shape[1]) if positions is None else positions
            spliced[POSITIONS] = counted + images[ROPE_DELTAS].permute(2, 0, 1)
        with contextlib.ExitStack() as hooks:
            for number, level in enumerate(deeper):
                layer, added = self.model.get_decoder().layers[number], torch.where(is_image, level, 0)
                hooks.enter_context(layer.register_forward_hook(lambda _, __, states, added=added: states + added))
            yield spliced


class MropeLanguageModel(SplicedLanguageModel):
    """Its tokens have a time, a row and a column. `rope_deltas` say how far each is from a plain count of tokens."""

    def forward(  # type: ignore[override]
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        image_embeds: torch.Tensor,
        rope_deltas: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        return self._scores(input_ids, attention_mask, {IMAGE_EMBEDS: image_embeds, ROPE_DELTAS: rope_deltas})
