"""Interprets a model's configuration: its class, inputs, outputs, task and label names."""

import inspect
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import transformers
from transformers.models.auto import modeling_auto

from trimkit.adapters.torch.loading.huggingface.repository import (
    CONFIG_FILE,
    MODULES_FILE,
    ModelFiles,
    Repository,
    encode_json,
    parse_json,
)
from trimkit.core.errors import InputError, summarize_error
from trimkit.core.results import TaskName
from trimkit.core.tokenizer_spec import ANSWER_OUTPUT_NAMES, list_placeholder_labels

type HeadKind = Literal["sequence", "token", "answer", "image", "none"]

_HEADS: dict[HeadKind, tuple[str, Any]] = {
    "sequence": ("ForSequenceClassification", modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING),
    "token": ("ForTokenClassification", modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING),
    "answer": ("ForQuestionAnswering", modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING),
    "image": ("ForImageClassification", modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING),
}
_PROBLEM_TYPES: dict[TaskName, str] = {
    "classification": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
_TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
_ENCODER_ARCHITECTURE = re.compile(r"(Model|ForMasked\w+|ForPreTraining)$|^$")
_GENERATIVE_ARCHITECTURE = re.compile(r"For(CausalLM|ConditionalGeneration)|LMHeadModel|EncoderDecoderModel")
_SUPPORTED_MODELS = (
    "`hf:` takes sequence, token and image classifiers, cross-encoders, sentence-transformers models, "
    "extractive question answering and bare encoders."
)


@dataclass(frozen=True)
class ModelConfiguration:
    files: ModelFiles
    """Their `architectures` names the class that is built, which may differ from the checkpoint's."""

    @classmethod
    def from_repository(cls, repository: Repository, class_count: int | None) -> Self:
        """Raise InputError for an unsupported model. A `class_count` asks for a classification head."""
        files = repository.read_files()
        original = cls(files)
        original._validate_support(repository.reference)
        head = original.head
        values = {key: x for key, x in original.values.items() if key not in ("dtype", "torch_dtype")}
        if class_count:
            if head not in ("token", "image"):
                head = "sequence" if original.is_text_model else "image"
            files = {name: x for name, x in files.items() if not _is_sentence_transformers_file(name)}
            values = {key: x for key, x in values.items() if key not in ("problem_type", "num_labels")}
            values |= _encode_labels(list_placeholder_labels(class_count))
        values["architectures"] = [original._select_class(head, repository.reference).__name__]
        return cls(files | {CONFIG_FILE: encode_json(values)})

    @cached_property
    def values(self) -> dict[str, Any]:
        return parse_json(self.files, CONFIG_FILE)

    @cached_property
    def sentence_modules(self) -> list[dict[str, Any]]:
        """The sentence-transformers modules that follow the encoder."""
        return parse_json(self.files, MODULES_FILE, [])[1:]

    @property
    def sentence_settings(self) -> dict[str, Any]:
        return parse_json(self.files, "config_sentence_transformers.json", {})

    @property
    def excludes_prompt_from_pooling(self) -> bool:
        names = (f"{entry['path']}/{CONFIG_FILE}" for entry in self.sentence_modules[:1])
        return not all(parse_json(self.files, name, {}).get("include_prompt", True) for name in names)

    @property
    def architecture(self) -> str:
        return (self.values.get("architectures") or [""])[0]

    @property
    def model_class(self) -> Any:
        return getattr(transformers, self.architecture, None)

    @property
    def head(self) -> HeadKind:
        kinds = (kind for kind, (suffix, _) in _HEADS.items() if suffix in self.architecture)
        return "none" if self.sentence_modules else next(kinds, "none")

    @property
    def is_text_model(self) -> bool:
        return self._main_input_name == "input_ids"

    @property
    def _main_input_name(self) -> str | None:
        classes = self.model_class or modeling_auto.MODEL_MAPPING.get(self._config_class, None)
        return getattr(classes[0] if isinstance(classes, tuple) else classes, "main_input_name", None)

    @property
    def _config_class(self) -> Any:
        return transformers.CONFIG_MAPPING[self.values["model_type"]]

    @property
    def output_names(self) -> tuple[str, ...]:
        if self.head == "none":
            return ("last_hidden_state", *(["sentence_embedding"] if self.sentence_modules else []))
        return ANSWER_OUTPUT_NAMES if self.head == "answer" else ("logits",)

    @property
    def label_names(self) -> list[str] | None:
        """None without a classification head, or if the configuration has only placeholders."""
        labels = self.create_config().id2label if self.output_names == ("logits",) else {}
        names = [str(labels[index]) for index in sorted(labels)]
        return None if names == list_placeholder_labels(len(names)) else names

    @property
    def tasks(self) -> dict[str, TaskName]:
        """By output name. Empty for a single score with no `problem_type`, whose task follows the labels."""
        if self.output_names != ("logits",):
            return {name: "embedding" if "sentence" in name else "tensor" for name in self.output_names}
        for task, problem_type in _PROBLEM_TYPES.items():
            if self.values.get("problem_type") == problem_type:
                return {"logits": task}
        return {"logits": "classification"} if self.create_config().num_labels > 1 else {}

    def accepts_argument(self, name: str) -> bool:
        return name in inspect.signature(self.model_class.forward).parameters

    def create_config(self) -> Any:
        """Any attention implementation but `eager` either fuses operators or downloads a kernel."""
        values = {key: x for key, x in self.values.items() if not key.endswith("_implementation")}
        values |= {"use_cache": False, "return_dict": True}
        values |= {"output_hidden_states": False, "output_attentions": False}
        try:
            return self._config_class.from_dict(values, attn_implementation="eager")
        except Exception as error:  # Each configuration class has its own validation errors.
            raise InputError(f"the model's {CONFIG_FILE} is invalid: {summarize_error(error)}") from error

    def with_values(self, values: dict[str, Any]) -> Self:
        return type(self)(self.files | {CONFIG_FILE: encode_json(self.values | values)})

    def with_right_padding(self) -> Self:
        values = parse_json(self.files, _TOKENIZER_CONFIG_FILE, {}) | {"padding_side": "right"}
        return type(self)(self.files | {_TOKENIZER_CONFIG_FILE: encode_json(values)})

    def with_labels(self, task: TaskName, names: list[str] | None) -> Self:
        """Describe a head that the configuration leaves unnamed."""
        if self.output_names != ("logits",) or self.label_names:
            return self
        label_count = self.create_config().num_labels
        values = _encode_labels(names) if names and len(names) == label_count else {}
        if task in _PROBLEM_TYPES and label_count > 1:
            values["problem_type"] = _PROBLEM_TYPES[task]
        return self.with_values(values)

    def _validate_support(self, reference: str) -> None:
        if not isinstance(self.values, dict) or not isinstance(self.values.get("model_type"), str):
            raise InputError(
                f"{reference} is not a transformers model: no {CONFIG_FILE} has its `model_type`"
            )
        is_known = self.values["model_type"] in transformers.CONFIG_MAPPING
        if self.values.get("auto_map") and not (is_known and self._is_remote_code_upstreamed()):
            raise InputError(
                f"{reference} needs its own Python code (`auto_map` in {CONFIG_FILE}), and trimkit runs no "
                "remote code. If you trust it, load it in a `model.factory`."
            )
        if not is_known:
            raise InputError(
                f"transformers {transformers.__version__} has no `model_type` "
                f"'{self.values['model_type']}', which {reference} needs"
            )
        if self.values.get("quantization_config"):
            raise InputError(f"{reference} is already quantized; set `model.pretrained` to the float model")
        name = self.architecture or self.values["model_type"]
        if self.head == "none" and not self.sentence_modules:
            if self._is_generative():
                raise InputError(
                    f"{reference} is a generative model ({name}), and text generation is not supported. "
                    f"{_SUPPORTED_MODELS}"
                )
            if not _ENCODER_ARCHITECTURE.search(self.architecture):
                raise InputError(f"{reference} is a {name}, which is not supported. {_SUPPORTED_MODELS}")
        if self._main_input_name not in ("input_ids", "pixel_values"):
            raise InputError(f"{reference} ({name}) takes neither text nor images. {_SUPPORTED_MODELS}")

    def _is_remote_code_upstreamed(self) -> bool:
        """Whether the code in `auto_map` defined a `model_type` that transformers has since adopted.

        Other remote code replaces a built-in class, such as with bidirectional attention, and may have the
        same tensors.
        """
        remote_name = str(self.values["auto_map"].get("AutoConfig")).rpartition(".")[2]
        return bool(self.model_class) and remote_name == self._config_class.__name__

    def _is_generative(self) -> bool:
        model_type = self.values["model_type"]
        is_masked = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        if self.architecture.endswith("WithLMHeadModel") and is_masked:  # XLM and FlauBERT.
            return False
        if _GENERATIVE_ARCHITECTURE.search(self.architecture) or self.values.get("is_decoder"):
            return True
        if self.architecture.endswith("EncoderModel"):
            return False
        is_decoder = model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_masked
        return is_decoder or model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

    def _select_class(self, head: HeadKind, reference: str) -> Any:
        if head != "none" and head == self.head and self.model_class:
            return self.model_class
        mappings = [modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING, modeling_auto.MODEL_MAPPING]
        for mapping in mappings if head == "none" else [_HEADS[head][1]]:
            if self._config_class in mapping:
                classes = mapping[self._config_class]
                return classes[0] if isinstance(classes, tuple) else classes
        suffix = "Model" if head == "none" else _HEADS[head][0]
        raise InputError(
            f"transformers has no `{suffix}` class for {reference} ({self.values['model_type']})"
        )


def _is_sentence_transformers_file(name: str) -> bool:
    return name == MODULES_FILE or "/" in name or (name.endswith(".json") and "sentence_" in name)


def _encode_labels(names: list[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
