"""Wraps a transformers model as a network that takes positional tensors and returns its named outputs."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import nn
from transformers import initialization, masking_utils

from trimkit.adapters.torch.loading.huggingface.configuration import ModelConfiguration
from trimkit.adapters.torch.loading.huggingface.sentence_modules import (
    build_sentence_modules,
    select_last_token,
)


class TransformersNetwork(nn.Module):
    """Shares the registries of `model`, so that its modules and tensors keep their names."""

    def __init__(self, model: Any, configuration: ModelConfiguration, input_names: Sequence[str]) -> None:
        super().__init__()
        object.__setattr__(self, "wrapped", model)  # `nn.Module` would register it as a child.
        for registry in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            setattr(self, registry, getattr(model, registry))
        self.input_names, self.output_names = tuple(input_names), configuration.output_names
        self.reads_end_token = configuration.head == "sequence" and hasattr(model, "classification_head")
        if configuration.sentence_modules:
            self.sentence_modules = build_sentence_modules(
                configuration.sentence_modules, configuration.files
            )
        self.embedding_width = configuration.sentence_settings.get("truncate_dim")

    def train(self, mode: bool = True) -> Self:
        self.wrapped.training = mode
        return super().train(mode)

    def forward(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        mask: Any = inputs.get("attention_mask")
        with _use_broadcast_masks():
            if self.reads_end_token:
                # BART selects the end token with a boolean index, whose data-dependent shape does not export.
                hidden_states = self.wrapped.base_model(**inputs).last_hidden_state
                return {"logits": self.classification_head(select_last_token(hidden_states, mask))}
            outputs = dict(self.wrapped(**inputs))
        if "sentence_embedding" in self.output_names:
            pooling, *others = self.sentence_modules
            embeddings = pooling(outputs["last_hidden_state"], mask)
            for module in others:
                embeddings = module(embeddings)
            width = self.embedding_width
            outputs["sentence_embedding"] = embeddings[:, :width] if width else embeddings
        return {name: outputs[name] for name in self.output_names}


@contextmanager
def _use_broadcast_masks() -> Iterator[None]:
    """Override the mask function of `eager` attention in the instance that transformers' models share."""
    masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["eager"] = _create_additive_mask
    try:
        yield
    finally:
        del masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["eager"]


def _create_additive_mask(**arguments: Any) -> torch.Tensor | None:
    """transformers omits the mask of a batch without padding, and a trace of that batch would ignore it.

    A padding mask has the shape (batch, 1, 1, length), so no (length, length) tensor is built per call.
    """
    mask, dtype = arguments["attention_mask"], arguments["dtype"]
    if arguments["mask_function"] is not masking_utils.bidirectional_mask_function:
        return masking_utils.eager_mask(**arguments | {"allow_is_bidirectional_skip": False})
    if mask is None:
        return None
    zero = torch.zeros((), dtype=dtype, device=mask.device)
    return torch.where(mask.unsqueeze(1).unsqueeze(1), zero, torch.finfo(dtype).min)


def get_constructor_arguments(configuration: ModelConfiguration) -> dict[str, Any]:
    """No output reads a bare encoder's pooler, and its checkpoint may lack it."""
    has_option = "add_pooling_layer" in inspect.signature(configuration.model_class.__init__).parameters
    return {"add_pooling_layer": False} if has_option and configuration.head == "none" else {}


def build_uninitialized_network(configuration: ModelConfiguration, input_names: Sequence[str]) -> nn.Module:
    """Return the network with allocated but unwritten parameters. The caller must load all of them."""
    with initialization.no_init_weights():
        arguments = get_constructor_arguments(configuration)
        model = configuration.model_class(configuration.create_config(), **arguments)
    model.tie_weights()
    return TransformersNetwork(model, configuration, input_names).eval()
