"""`hf:` models, on tiny directories built from a configuration."""

import csv
import json
import os
import shutil

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.in_process import compress_in_process, get_artifacts_by_name, run_in_process

from trimkit.adapters.protocols.provider import ExampleData
from trimkit.core.errors import InputError
from trimkit.core.tokenizer_spec import TextModelSpec
from trimkit.data.text.tokenizer import TextTokenizer
from trimkit.options.model import ModelOptions

in_torch = run_in_framework_process("torch")
INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids")


def create_model(directory, **options):
    from trimkit.adapters.torch import provider

    model_options = ModelOptions(pretrained=f"hf:{directory}", **options)
    return provider.create_model(model_options, ExampleData(None, None), 0)


def create_padded_batch(length):
    """The first sample has 4 tokens, and the second has no padding."""
    token_ids = np.random.default_rng(length).integers(5, 17, (2, length))
    mask = (np.arange(length) < np.array([[4], [length]])).astype(np.int64)
    return [token_ids * mask, mask, token_ids % 2 * mask]


def run_reference(model, batch):
    import torch

    with torch.no_grad():
        return model(**dict(zip(INPUT_NAMES, map(torch.tensor, batch), strict=False)))


def project_vector(dense, vector):
    """Apply the Dense and Normalize modules of `save_sentence_model`."""
    projected = np.tanh(dense.weight.detach().numpy() @ vector + dense.bias.detach().numpy())
    return projected / np.linalg.norm(projected)


def write_reviews(path, count):
    rng = np.random.default_rng(0)
    rows = [("sentence", "label")]
    for index in range(count):
        adjective = rng.choice([["bad", "awful"], ["good", "great"]][index % 2])
        rows.append((f"the film was {'very ' * rng.integers(2)}{adjective}", ["no", "yes"][index % 2]))
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return {"source": "table", "path": str(path), "text": "sentence", "label": "label"}


@pytest.mark.parametrize(
    ("class_name", "settings", "input_count", "tasks"),
    [
        ("BertForSequenceClassification", {"num_labels": 1}, 3, {"logits": "regression"}),
        (
            "RobertaForSequenceClassification",
            {"problem_type": "multi_label_classification", "type_vocab_size": 1},
            2,
            {"logits": "multi_label"},
        ),
        ("BertForTokenClassification", {"num_labels": 3}, 3, {"logits": "classification"}),
        (
            "DistilBertForQuestionAnswering",
            {"hidden_dim": 32},
            2,
            {"start_logits": "tensor", "end_logits": "tensor"},
        ),
        ("BertModel", {}, 3, {"last_hidden_state": "tensor"}),
    ],
)
@in_torch
def test_saved_model_equals_transformers_without_its_source(
    tmp_path, class_name, settings, input_count, tasks
):
    from support.huggingface_models import save_text_model

    from trimkit.adapters.torch import provider

    reference = save_text_model(tmp_path / "source", class_name, **settings)
    create_model(tmp_path / "source").save(tmp_path)
    shutil.rmtree(tmp_path / "source")

    model = provider.load_model(tmp_path)

    assert [spec.name for spec in model.signature.inputs] == list(INPUT_NAMES[:input_count])
    assert {spec.name: spec.task for spec in model.signature.outputs} == tasks
    batch = create_padded_batch(9)[:input_count]
    for name, actual in zip(tasks, model.predict_outputs(batch), strict=True):
        np.testing.assert_allclose(actual, run_reference(reference, batch)[name], atol=1e-5)


@pytest.mark.parametrize(
    ("pooling", "reduction"),
    [
        ({"pooling_mode_mean_tokens": True}, "mean"),
        ({"pooling_mode_cls_token": True}, "first"),
        ({"pooling_mode": "max"}, "max"),
        ({"pooling_mode": "lasttoken"}, "last"),
        ({"pooling_mode": "weightedmean"}, "weighted"),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, "root"),
    ],
)
@in_torch
def test_sentence_embedding_of_a_padded_sample_pools_only_its_tokens(tmp_path, pooling, reduction):
    from support.huggingface_models import save_sentence_model

    encoder, dense = save_sentence_model(tmp_path, pooling)
    batch = create_padded_batch(9)
    tokens = run_reference(encoder, [array[:1, :4] for array in batch]).last_hidden_state[0].numpy()
    pooled = {
        "mean": tokens.mean(0),
        "first": tokens[0],
        "max": tokens.max(0),
        "last": tokens[-1],
        "weighted": np.average(tokens, 0, [1, 2, 3, 4]),
        "root": tokens.sum(0) / 2,
    }[reduction]

    _, embeddings = create_model(tmp_path).predict_outputs(batch)

    np.testing.assert_allclose(embeddings[0], project_vector(dense, pooled), atol=1e-5)


@in_torch
def test_tokenizer_truncates_to_the_positions_that_the_model_has(tmp_path):
    from support.huggingface_models import MAX_POSITIONS, save_text_model
    from tokenizers import Tokenizer

    from trimkit.adapters.torch import huggingface

    labels = {0: "no", 1: "yes"}
    save_text_model(tmp_path / "source", "RobertaForSequenceClassification", id2label=labels, pad_token_id=1)

    huggingface.write_preprocessing(f"hf:{tmp_path}/source", None, False, tmp_path)

    encoding = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("good " * 100)
    assert len(encoding) == MAX_POSITIONS - 2
    batch = [np.array([x]) for x in (encoding.ids, encoding.attention_mask, encoding.type_ids)]
    assert create_model(tmp_path / "source").predict(batch).shape == (1, 2)
    spec = TextModelSpec.read(tmp_path)
    assert (spec.task, spec.label_names, spec.pair_encoding) == ("classification", ["no", "yes"], "joint")


def encode_text(source, *texts):
    """Return the inputs for one sequence, from the tokenizer that a run stores for `source`."""
    from trimkit.adapters.torch import huggingface

    (directory := source / "preprocessing").mkdir(exist_ok=True)
    huggingface.write_preprocessing(f"hf:{source}", None, False, directory)
    tokenizer = TextTokenizer.from_directory(directory)
    (((sequence,),),) = tokenizer.encode_samples([texts], "the input", is_separate=False)
    return [np.array([sequence.inputs[name]]) for name in tokenizer.spec.input_names]


@pytest.mark.parametrize(
    ("class_name", "settings", "expected_length"),
    [
        ("EsmForSequenceClassification", {}, 47),
        ("LukeForSequenceClassification", {"entity_vocab_size": 4, "entity_emb_size": 4}, 47),
        ("BigBirdForSequenceClassification", {"block_size": 4, "num_random_blocks": 1}, 28),
    ],
)
@in_torch
def test_longest_sequence_equals_transformers(tmp_path, class_name, settings, expected_length):
    from support.huggingface_models import save_text_model

    reference = save_text_model(tmp_path, class_name, **settings)

    batch = encode_text(tmp_path, "the film was very good " * 20)

    np.testing.assert_allclose(
        create_model(tmp_path).predict(batch), run_reference(reference, batch).logits, atol=1e-5
    )
    assert batch[0].shape == (1, expected_length)


@in_torch
def test_default_prompt_starts_each_sequence_once(tmp_path):
    import transformers
    from support.huggingface_models import save_text_model

    save_text_model(tmp_path, num_labels=1)
    settings = {"prompts": {"query": "the plot "}, "default_prompt_name": "query"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(settings))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)

    for first, *others in (["good", "a film"], [""], ["good [SEP] bad"]):
        expected = tokenizer(f"the plot {first}", *others)["input_ids"]
        assert encode_text(tmp_path, first, *others)[0].tolist() == [expected]


@in_torch
def test_settings_of_the_transformer_module_are_applied_or_refused(tmp_path):
    from support.huggingface_models import save_sentence_model

    save_sentence_model(tmp_path)
    path = tmp_path / "sentence_bert_config.json"
    path.write_text(json.dumps({"processing_kwargs": {"text": {"max_length": 7}}}))
    assert encode_text(tmp_path, "good " * 20)[0].shape == (1, 7)

    for settings, message in (
        ({"modality_config": {"text": {}, "message": {}}}, "chat template"),
        ({"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        ({"processing_kwargs": {"common": {"add_special_tokens": False}}}, "add_special_tokens"),
    ):
        path.write_text(json.dumps(settings))
        with pytest.raises(InputError, match=message):
            create_model(tmp_path)


@in_torch
def test_exported_tokenizer_pads_on_the_right(tmp_path):
    import transformers
    from support.huggingface_models import save_text_model, update_json

    from trimkit.adapters.torch import huggingface

    source, output_directory = tmp_path / "source", tmp_path / "out"
    save_text_model(source)
    update_json(source / "tokenizer_config.json", padding_side="left")
    create_model(source).save(tmp_path)

    huggingface.write_hub_files(tmp_path, "classification", None, output_directory)

    tokenizer = transformers.AutoTokenizer.from_pretrained(output_directory)
    assert tokenizer(["good", "a good film"], padding=True)["attention_mask"][0] == [1, 1, 1, 0, 0]


@in_torch
def test_upstreamed_remote_code_and_reordered_placeholder_labels_are_kept(tmp_path):
    from support.huggingface_models import save_text_model, update_json

    save_text_model(tmp_path, id2label={0: "LABEL_1", 1: "LABEL_0"})
    update_json(tmp_path / "config.json", auto_map={"AutoConfig": "configuration_bert.BertConfig"})

    assert create_model(tmp_path).signature.outputs[0].label_names == ("LABEL_1", "LABEL_0")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 32}}),
        ("Bit", {"size": {"shortest_edge": 35}, "crop_size": 32}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": 32}),
        ("MobileViT", {"size": {"shortest_edge": 37}, "crop_size": 32}),
        ("EfficientNet", {"size": {"height": 32, "width": 32}, "rescale_offset": True}),
    ],
)
@in_torch
def test_image_steps_equal_the_processor_at_any_aspect_ratio(tmp_path, name, settings):
    import transformers
    from PIL import Image
    from support.huggingface_models import save_image_model

    from trimkit.adapters.torch import huggingface
    from trimkit.data.preprocessing.steps import compile_steps

    processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    save_image_model(tmp_path, processor, ["a", "b"])

    huggingface.write_preprocessing(f"hf:{tmp_path}", None, True, tmp_path)

    steps = json.loads((tmp_path / "steps.json").read_text())
    for width in range(32, 48):
        image = np.random.default_rng(width).integers(0, 256, (40, width, 3), dtype=np.uint8)
        expected = np.moveaxis(processor(Image.fromarray(image))["pixel_values"][0], 0, -1)
        np.testing.assert_allclose(compile_steps(steps, image.shape)(image[None])[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "generative"),
        ({"model_type": "t5", "architectures": ["T5Model"]}, "generative"),
        ({"architectures": ["CustomModel"], "auto_map": {"AutoModel": "custom.CustomModel"}}, "remote code"),
        ({"auto_map": {"AutoModel": "custom.BertModel"}}, "remote code"),
        ({"auto_map": {"AutoConfig": "custom.AlibiBertConfig"}}, "remote code"),
        ({"model_type": "unreleased"}, "no `model_type` 'unreleased'"),
        ({"architectures": ["BertForMultipleChoice"]}, "BertForMultipleChoice, which is not supported"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"architectures": ["BertForSequenceClassification"]}, "classifier.bias. Set `model.num_classes`"),
        ({"num_hidden_layers": 3}, "missing or of the wrong shape"),
    ],
)
@in_torch
def test_unsupported_configuration_is_refused(tmp_path, values, message):
    from support.huggingface_models import save_text_model, update_json

    save_text_model(tmp_path, "BertModel")
    update_json(tmp_path / "config.json", **values)

    with pytest.raises(InputError, match=message):
        create_model(tmp_path)


@in_torch
def test_pickled_checkpoint_loads_only_if_it_holds_no_code(tmp_path):
    import torch
    from support.huggingface_models import save_text_model

    reference, batch = save_text_model(tmp_path), create_padded_batch(6)
    (tmp_path / "model.safetensors").unlink()
    torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin")
    np.testing.assert_allclose(
        create_model(tmp_path).predict(batch), run_reference(reference, batch)[0], atol=1e-5
    )

    torch.save({"function": os.getcwd}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="unsafe pickle"):
        create_model(tmp_path)


@in_torch
def test_directory_without_a_tokenizer_is_refused(tmp_path):
    from support.huggingface_models import save_text_model

    save_text_model(tmp_path)
    (tmp_path / "tokenizer.json").unlink()

    with pytest.raises(InputError, match="no tokenizer files"):
        create_model(tmp_path)


@in_torch
def test_image_classifier_has_its_processor_and_class_order(tmp_path, photos):
    import torch
    import transformers
    from PIL import Image
    from support.huggingface_models import save_image_model

    import trimkit

    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    reference = save_image_model(tmp_path / "source", processor, ["Red", "Green", "Blue"])
    recipe = {
        "model": {"pretrained": f"hf:{tmp_path}/source"},
        "data": {"source": "images", "path": str(photos)},
        "stages": [{"stage": "train", "epochs": 0}, {"stage": "export", "from": "source"}],
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))

    run_in_process(tmp_path / "recipe.yaml", tmp_path / "out")

    predictor, path = trimkit.load(tmp_path / "out/torch/source.onnx"), photos / "red/00.png"
    expected = reference(torch.tensor(np.array(processor(Image.open(path))["pixel_values"]))).logits
    np.testing.assert_allclose(predictor.predict(path).outputs, expected.detach(), atol=1e-3)
    manifest = json.loads((tmp_path / "out/torch/source.onnx.json").read_text())
    assert manifest["outputs"][0]["label_names"] == ["Red", "Green", "Blue"]


@in_torch
def test_compress_writes_the_huggingface_directory_of_a_bare_path(tmp_path):
    import onnx
    import onnxruntime
    from support.huggingface_models import save_sentence_model

    encoder, dense = save_sentence_model(tmp_path / "source", num_hidden_layers=1)
    data = write_reviews(tmp_path / "reviews.csv", 40)
    del data["label"]

    compress_in_process(tmp_path / "source", data, tmp_path / "out", format="huggingface")

    root = tmp_path / "out/torch/quantized"
    names = {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}
    assert names == {
        *("config.json", "tokenizer.json", "tokenizer_config.json", "onnx/model.onnx"),
        *("modules.json", "sentence_bert_config.json", "1_Pooling/config.json", "2_Dense/config.json"),
        *("2_Dense/model.safetensors", "onnx/model_quantized.onnx"),
    }
    assert (root / "onnx/model_quantized.onnx").read_bytes() == root.with_suffix(".onnx").read_bytes()
    layer_names = {node.name for node in onnx.load(root / "onnx/model.onnx").graph.node}
    assert {"encoder.layer.0.attention.self.query", "encoder.layer.0.output.dense"} <= layer_names
    session = onnxruntime.InferenceSession(root / "onnx/model.onnx")
    assert [output.name for output in session.get_outputs()] == ["last_hidden_state", "sentence_embedding"]
    for batch in map(create_padded_batch, (5, 37)):
        hidden_states, _ = session.run(None, dict(zip(INPUT_NAMES, batch, strict=True)))
        np.testing.assert_allclose(hidden_states, run_reference(encoder, batch).last_hidden_state, atol=1e-4)
    # sentence-transformers derives the embedding from `last_hidden_state`, in float.
    session = onnxruntime.InferenceSession(root / "onnx/model_quantized.onnx")
    hidden_states, embeddings = session.run(None, dict(zip(INPUT_NAMES, batch, strict=True)))
    np.testing.assert_allclose(embeddings[0], project_vector(dense, hidden_states[0, :4].mean(0)), atol=1e-5)


@in_torch
def test_new_head_is_fine_tuned_and_pruned(tmp_path):
    import onnx
    from support.huggingface_models import save_text_model

    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    save_text_model(
        tmp_path / "encoder", "BertForMaskedLM", num_hidden_layers=1, initializer_range=0.1, **dropouts
    )
    recipe = {
        "model": {"pretrained": "hf:encoder", "num_classes": 2},
        "data": write_reviews(tmp_path / "reviews.csv", 200),
        "stages": [
            {"stage": "train", "name": "tuned", "learning_rate": 0.01, "batch_size": 8},
            {"stage": "prune", "name": "narrow", "method": "channels", "macs": 0.7, "learning_rate": 1e-3},
            {"stage": "export", "from": "narrow", "formats": ["huggingface"]},
            {"stage": "evaluate"},
        ],
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))

    artifact = get_artifacts_by_name(run_in_process(tmp_path / "recipe.yaml", tmp_path / "out"))[
        "narrow.onnx"
    ]

    assert artifact["metrics"]["accuracy"] > 0.9
    rates = [epoch["learning_rate"] for epoch in artifact["history"]]
    np.testing.assert_allclose(rates, [1e-3, 2e-3 / 3, 1e-3 / 3], rtol=1e-5)
    config = json.loads((tmp_path / "out/torch/narrow/config.json").read_text())
    assert config["architectures"] == ["BertForSequenceClassification"]
    assert config["id2label"] == {"0": "no", "1": "yes"}
    graph = onnx.load(tmp_path / "out/torch/narrow/onnx/model.onnx").graph
    (bias,) = (x for x in graph.initializer if x.name.endswith("intermediate.dense.bias"))
    assert bias.dims[0] < config["intermediate_size"]


@in_torch
def test_embeddings_are_not_prunable_kernels(tmp_path):
    from support.huggingface_models import save_text_model

    from trimkit.adapters.torch.pruning.kernels import get_kernels

    save_text_model(tmp_path)

    names = get_kernels(create_model(tmp_path)).keys()

    assert "bert.encoder.layer.0.intermediate.dense" in names
    assert not any("embeddings" in name for name in names)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"architecture": "mlp", "input_shape": [4], "num_classes": 2}, "huggingface needs"),
        ({"pretrained": "hf:./absent"}, "no such file or directory"),
    ],
)
def test_invalid_recipe_is_refused_before_any_task(tmp_path, model, message):
    recipe = {"model": model, "stages": [{"stage": "export", "formats": ["huggingface"]}]}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))

    with pytest.raises(InputError, match=message):
        run_in_process(tmp_path / "recipe.yaml", tmp_path / "out")
