"""Converts a model's tokenizer to one `tokenizers` file, which runs without transformers."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer

from trimkit.adapters.torch.loading.huggingface.configuration import ModelConfiguration
from trimkit.adapters.torch.loading.huggingface.repository import CONFIG_FILE, Repository, parse_json
from trimkit.core.errors import InputError, summarize_error

DEFAULT_MAX_LENGTH = 512
"""For a model with relative positions whose tokenizer declares no limit."""
_UNLIMITED_LENGTH = 10**6
_VOCABULARY_SUFFIXES = ("tokenizer.json", "vocab.txt", "vocab.json", ".model")
_PAD_OFFSET_MODEL_TYPES = (
    *("roberta", "camembert", "mpnet", "longformer", "data2vec-text", "xmod", "ibert"),
    *("esm", "luke", "lilt", "layoutlmv3", "markuplm"),
)
"""Parts of the types whose position indices start after the padding index."""
_SUPPORTED_PROCESSING_KEYS = {"max_length", "padding", "padding_side"}


@dataclass(frozen=True)
class ModelTokenizer:
    backend: Tokenizer
    """As transformers builds it, with neither truncation nor padding."""
    input_names: list[Any]
    pad_id: int
    max_length: int
    truncation_side: str
    padding_side: str
    prompt: str
    """The default prompt of a sentence-transformers model."""

    def create_standalone(self, configuration: ModelConfiguration) -> Tokenizer:
        """Return a copy that truncates, and that applies the `do_lower_case` of sentence-transformers."""
        tokenizer = Tokenizer.from_str(self.backend.to_str())
        tokenizer.enable_truncation(self.max_length, direction=self.truncation_side)
        if _get_sentence_config(configuration).get("do_lower_case"):
            steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
            tokenizer.normalizer = normalizers.Sequence(steps)
        return tokenizer


def load_tokenizer(repository: Repository, configuration: ModelConfiguration) -> ModelTokenizer:
    # Without a vocabulary file, transformers would return a tokenizer of only the special tokens.
    if not any(name.endswith(_VOCABULARY_SUFFIXES) for name in configuration.files):
        raise InputError(
            f"{repository.reference} has no tokenizer files; save them there with `tokenizer.save_pretrained`"
        )
    _validate_sentence_config(configuration, repository.reference)
    try:
        directory = repository.directory / repository.encoder_subdirectory
        tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # Each tokenizer class has its own errors.
        cause = summarize_error(error)
        raise InputError(f"cannot load the tokenizer of {repository.reference}: {cause}") from error
    if not isinstance(backend := getattr(tokenizer, "backend_tokenizer", None), Tokenizer):
        raise InputError(
            f"{repository.reference} uses {type(tokenizer).__name__}, which has no tokenizer.json form"
        )
    backend.no_padding()
    backend.no_truncation()
    config = configuration.create_config()
    if len(tokenizer) > (vocabulary_size := getattr(config, "vocab_size", len(tokenizer))):
        raise InputError(
            f"the tokenizer of {repository.reference} has {len(tokenizer)} tokens, but `vocab_size` in "
            f"{CONFIG_FILE} is {vocabulary_size}"
        )
    uses_token_types = (
        "token_type_ids" in tokenizer.model_input_names
        and configuration.accepts_argument("token_type_ids")
        and getattr(config, "type_vocab_size", 2) > 1
    )
    pad_ids = (tokenizer.pad_token_id, getattr(config, "pad_token_id", None), tokenizer.eos_token_id, 0)
    return ModelTokenizer(
        backend=backend,
        input_names=["input_ids", "attention_mask", *["token_type_ids"] * uses_token_types],
        pad_id=next(index for index in pad_ids if index is not None),
        max_length=_get_max_length(configuration, config, tokenizer.model_max_length),
        truncation_side=tokenizer.truncation_side,
        padding_side=tokenizer.padding_side,
        prompt=_get_default_prompt(configuration),
    )


def _get_sentence_config(configuration: ModelConfiguration) -> dict[str, Any]:
    names = (name for name in configuration.files if name.startswith("sentence_") and name.endswith(".json"))
    return parse_json(configuration.files, next(names, ""), {})


def _get_processing_arguments(configuration: ModelConfiguration) -> dict[str, Any]:
    """Return the keyword arguments with which sentence-transformers calls the tokenizer."""
    arguments = _get_sentence_config(configuration).get("processing_kwargs") or {}
    return (arguments.get("text") or {}) | (arguments.get("common") or {})


def _validate_sentence_config(configuration: ModelConfiguration, reference: str) -> None:
    """Refuse the settings of the Transformer module that change its output and are not implemented."""
    modalities = _get_sentence_config(configuration).get("modality_config") or {}
    output_name = modalities.get("text", {}).get("method_output_name")
    if "message" in modalities:
        setting = "a chat template (`message` in `modality_config`)"
    elif output_name not in (None, *configuration.output_names):
        setting = f"`method_output_name: {output_name}`"
    elif keys := _get_processing_arguments(configuration).keys() - _SUPPORTED_PROCESSING_KEYS:
        setting = f"`{min(keys)}` in `processing_kwargs`"
    else:
        return
    raise InputError(f"the Transformer module of {reference} uses {setting}, which is not supported")


def _get_default_prompt(configuration: ModelConfiguration) -> str:
    config = configuration.sentence_settings
    prompt = (config.get("prompts") or {}).get(config.get("default_prompt_name"), "")
    if prompt and configuration.excludes_prompt_from_pooling:
        raise InputError("a default prompt with `include_prompt: false` in Pooling is not supported")
    return prompt or ""


def _get_max_length(configuration: ModelConfiguration, config: Any, tokenizer_limit: int) -> int:
    limits = [
        _get_processing_arguments(configuration).get("max_length")
        or _get_sentence_config(configuration).get("max_seq_length")
        or tokenizer_limit
    ]
    if getattr(config, "attention_type", None) == "block_sparse":
        # BigBird uses full attention up to this length, and the exported graph has only that branch.
        limits.append((5 + 2 * config.num_random_blocks) * config.block_size)
    if (position_count := getattr(config, "max_position_embeddings", None) or 0) > 0:
        has_offset = any(part in config.model_type for part in _PAD_OFFSET_MODEL_TYPES)
        limits.append(position_count - has_offset * ((config.pad_token_id or 0) + 1))
    return int(min(limits)) if min(limits) < _UNLIMITED_LENGTH else DEFAULT_MAX_LENGTH
