"""Implements `HuggingFaceAdapter`, and creates the model of `model.pretrained: hf:...`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from trimkit.adapters.protocols.provider import ExampleData
from trimkit.adapters.torch.inference import run_network
from trimkit.adapters.torch.loading import checkpoints
from trimkit.adapters.torch.loading.huggingface import network as networks
from trimkit.adapters.torch.loading.huggingface.configuration import ModelConfiguration
from trimkit.adapters.torch.loading.huggingface.directory import build_hub_files
from trimkit.adapters.torch.loading.huggingface.repository import Repository
from trimkit.adapters.torch.loading.huggingface.tokenizer import ModelTokenizer, load_tokenizer
from trimkit.adapters.torch.loading.output_specs import describe_outputs
from trimkit.adapters.torch.loading.sources import NetworkSource, write_files
from trimkit.adapters.torch.model import WEIGHTS_FILE_NAME, TorchModel
from trimkit.core import progress
from trimkit.core.errors import InputError, summarize_error
from trimkit.core.results import TaskName
from trimkit.core.signature import Signature, TensorSpec
from trimkit.core.tokenizer_spec import TOKENIZER_FILE_NAME, TextModelSpec
from trimkit.data.preprocessing.steps import infer_output_shape
from trimkit.formats.comparison import Tolerance, is_close
from trimkit.options.model import ModelOptions

EXAMPLE_LENGTH = 16
LENGTH_AXIS = "sequence"
_PADDING_TOLERANCE = Tolerance(absolute=1e-6, peak_relative=1e-3)


def write_preprocessing(reference: str, class_count: int | None, has_images: bool, directory: Path) -> None:
    repository = Repository.open(reference)
    configuration = ModelConfiguration.from_repository(repository, class_count)
    if has_images and configuration.is_text_model:
        raise InputError(f"{reference} takes text, but `data` holds images")
    steps = _derive_image_steps(repository) if has_images else []
    (directory / "steps.json").write_text(json.dumps(steps))
    if not configuration.is_text_model:
        return
    tokenizer = load_tokenizer(repository, configuration)
    tokenizer.create_standalone(configuration).save(str(directory / TOKENIZER_FILE_NAME), pretty=False)
    tasks = {} if class_count else configuration.tasks
    spec = TextModelSpec(
        input_names=tokenizer.input_names,
        pad_id=tokenizer.pad_id,
        pair_encoding="separate" if configuration.sentence_modules else "joint",
        prompt=tokenizer.prompt,
        task=tasks if len(tasks) > 1 else next(iter(tasks.values()), None),
        label_names=configuration.label_names if tasks else None,
    )
    spec.write(directory)


def write_hub_files(
    model_directory: Path, task: TaskName, label_names: list[str] | None, directory: Path
) -> None:
    configuration = ModelConfiguration(NetworkSource.load(model_directory).hub_files)
    configuration = configuration.with_labels(task, label_names)
    write_files(directory, build_hub_files(configuration, model_directory / WEIGHTS_FILE_NAME))


def create_model(options: ModelOptions, data: ExampleData) -> TorchModel:
    assert options.pretrained
    repository = Repository.open(options.pretrained)
    configuration = ModelConfiguration.from_repository(repository, options.num_classes)
    if options.dynamic_axes or (options.input_shape and configuration.is_text_model):
        key = "dynamic_axes" if options.dynamic_axes else "input_shape"
        raise InputError(f"`model.{key}` does not apply to {options.pretrained}, which declares its inputs")
    tokenizer = load_tokenizer(repository, configuration) if configuration.is_text_model else None
    if tokenizer:
        signature = _create_text_signature(tokenizer)
        backend_file = {TOKENIZER_FILE_NAME: tokenizer.backend.to_str().encode()}
        configuration = ModelConfiguration(backend_file | configuration.files)
        if getattr(configuration.create_config(), "pad_token_id", None) is None:
            configuration = configuration.with_values({"pad_token_id": tokenizer.pad_id})
    else:
        signature = _create_image_signature(repository, configuration, options, data)
    input_names = [spec.name for spec in signature.inputs]
    if options.weights:
        network = networks.build_uninitialized_network(configuration, input_names)
        checkpoints.load_weights(network, Path(options.weights))
    else:
        network = _load_network(repository, configuration, input_names, options.replaces_head)
    try:
        signature = describe_outputs(network, signature)
    except (RuntimeError, ValueError, TypeError, KeyError, IndexError) as error:
        inputs = ", ".join(f"'{spec.name}' of {list(spec.shape)}" for spec in signature.inputs)
        raise InputError(
            f"{options.pretrained} ({configuration.architecture}) fails on {inputs}: {summarize_error(error)}"
        ) from error
    if tokenizer and _depends_on_padding(network, signature, tokenizer):
        progress.add_note(
            f"The outputs of {configuration.architecture} depend on padding, also in transformers. "
            "trimkit adds none; batch only texts of equal length when you run the file yourself."
        )
    elif tokenizer and tokenizer.padding_side == "left":
        # Left padding shifts the positions, so that an output would depend on the rest of its batch.
        configuration = configuration.with_right_padding()
    if configuration.excludes_prompt_from_pooling:
        progress.add_note(
            f"Pooling of {options.pretrained} has `include_prompt: false`, but the file pools every token. "
            "It equals sentence-transformers only on texts without a prompt."
        )
    signature = _declare_outputs(signature, configuration, options, data)
    return TorchModel(network, signature, NetworkSource({"hub_inputs": input_names}, {}, configuration.files))


def _derive_image_steps(repository: Repository) -> list[Any]:
    # The image processors import torchvision, which a text model does not need.
    from trimkit.adapters.torch.loading.huggingface.image_processor import derive_image_steps

    return derive_image_steps(repository)


def _create_text_signature(tokenizer: ModelTokenizer) -> Signature:
    shape = (min(EXAMPLE_LENGTH, max(2, tokenizer.max_length // 2)),)
    return Signature(
        inputs=tuple(
            TensorSpec(name=name, shape=shape, dtype="int64", dynamic_axes={0: LENGTH_AXIS})
            for name in tokenizer.input_names
        )
    )


def _create_image_signature(
    repository: Repository, configuration: ModelConfiguration, options: ModelOptions, data: ExampleData
) -> Signature:
    steps: list[Any] = []
    with suppress(InputError):  # `write_preprocessing` reports it if the data needs the steps.
        steps = _derive_image_steps(repository)
    config = configuration.create_config()
    size = np.broadcast_to(getattr(config, "image_size", 224), 2).tolist()
    shape = infer_output_shape(steps, (*size, getattr(config, "num_channels", 3)))
    if data.inputs and (sample := next(iter(data.inputs.values()))).ndim == 4:
        shape = sample.shape[1:]
    spec = TensorSpec(name="pixel_values", shape=tuple(options.input_shape or shape), channels_first=True)
    return Signature(inputs=(spec,), steps=tuple(steps))


def _load_network(
    repository: Repository, configuration: ModelConfiguration, input_names: list[str], replaces_head: bool
) -> nn.Module:
    """transformers only renames and assigns the tensors, which trimkit's own reader supplies."""
    reference = repository.reference
    model, loading_info = configuration.model_class.from_pretrained(
        None,
        config=configuration.create_config(),
        state_dict=repository.read_weights(repository.encoder_subdirectory),
        dtype=torch.float32,
        attn_implementation="eager",
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **networks.get_constructor_arguments(configuration),
    )
    random_names = {*loading_info["missing_keys"], *(name for name, *_ in loading_info["mismatched_keys"])}
    encoder_prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    encoder_names = {
        name for name in random_names if name.startswith(encoder_prefix) and "pooler" not in name
    }
    if names := sorted(encoder_names if replaces_head else random_names):
        advice = "" if encoder_names else " Set `model.num_classes` and add a `train` stage for a new head."
        raise InputError(
            f"the weights of {reference} do not fit {configuration.architecture}: {len(names)} tensors are "
            f"missing or of the wrong shape, such as {names[0]}.{advice}"
        )
    network = networks.TransformersNetwork(model, configuration, input_names).eval()
    for index, entry in enumerate(configuration.sentence_modules):
        if (module := network.sentence_modules[index]).state_dict():
            try:
                module.load_state_dict(repository.read_weights(entry["path"]))
            except RuntimeError as error:
                raise InputError(
                    f"the weights of {reference}/{entry['path']} do not fit its config"
                ) from error
    return network


def _depends_on_padding(network: nn.Module, signature: Signature, tokenizer: ModelTokenizer) -> bool:
    token_ids = np.array([tokenizer.backend.encode("a short text").ids[: tokenizer.max_length // 2]])
    batch = [token_ids, np.ones_like(token_ids), np.zeros_like(token_ids)][: len(signature.inputs)]
    widths = ((0, 0), (0, token_ids.shape[1]))
    padded_batch = [
        np.pad(x, widths, constant_values=0 if i else tokenizer.pad_id) for i, x in enumerate(batch)
    ]
    pairs = zip(*(run_network(network, signature, arrays) for arrays in (batch, padded_batch)), strict=True)
    return not all(
        is_close(expected, actual[:, : expected.shape[1]], _PADDING_TOLERANCE) for expected, actual in pairs
    )


def _declare_outputs(
    signature: Signature, configuration: ModelConfiguration, options: ModelOptions, data: ExampleData
) -> Signature:
    """A head of `num_classes` outputs declares no task, so that it follows the labels."""
    tasks = configuration.tasks or {"logits": "classification" if data.output_width == 2 else "regression"}
    label_names = configuration.label_names if configuration.tasks else None
    outputs = []
    for spec, name in zip(signature.outputs, configuration.output_names, strict=True):
        fields: dict[str, Any] = {"name": name, "label_names": label_names and tuple(label_names)}
        if name == "logits":
            fields |= {"kind": "logits", "channels_first": False}
        if not options.num_classes:
            fields |= {"task": tasks[name], "is_task_declared": True}
        outputs.append(spec.model_copy(update=fields))
    width = getattr(configuration.create_config(), "hidden_size", None)
    return signature.model_copy(update={"outputs": tuple(outputs), "transformer_width": width})
