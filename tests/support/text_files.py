"""A tiny ONNX text encoder with a tokenizer and a manifest, which needs no framework."""

import hashlib

import numpy as np
import onnx
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from trimkit.core.manifest import FORMAT_VERSION, Manifest, attach_tokenizer
from trimkit.core.tokenizer_spec import TOKENIZER_FILE_NAME, TextModelSpec

VOCABULARY = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "good",
    "bad",
    "zürich",
    "ada",
    "the",
    "film",
    "is",
    "in",
    '"',
]
MAX_LENGTH, WIDTH = 12, 32
INPUT_NAMES = ["input_ids", "attention_mask"]
# Channels 0, 1 and 2 of the embedding mark "bad", "good" and names.
_ENCODER = """
    embedded = Gather(table, input_ids)
    mask = Cast<to=1>(attention_mask)
    one = Constant<value_float=1.0>()
    minimum = Constant<value_float=-10000.0>()
    axis1 = Constant<value_ints=[1]>()
    inverted = Sub(one, mask)
    penalty = Mul(inverted, minimum)
    bias = Unsqueeze(penalty, axis1)
    queries = MatMul(embedded, query)
    keys = Transpose<perm=[0, 2, 1]>(embedded)
    scores = MatMul(queries, keys)
    masked = Add(scores, bias)
    attention = Softmax(masked)
    context = MatMul(attention, embedded)
    first = Constant<value_int=0>()
    pooled = Gather<axis=1>(context, first)
"""
_HEADS = {
    "classifier": ("logits = MatMul(pooled, sentiment)", {"logits": (["batch", 2], "classification")}),
    "tagger": ("logits = MatMul(embedded, entity)", {"logits": (["batch", "length", 2], "classification")}),
    "embedder": (
        "last_hidden_state = MatMul(context, projection) sentence_embedding = MatMul(pooled, projection)",
        {
            "last_hidden_state": (["batch", "length", WIDTH], "tensor"),
            "sentence_embedding": (["batch", WIDTH], "embedding"),
        },
    ),
    "answerer": (
        "tags = MatMul(embedded, entity) second = Constant<value_int=1>()"
        "start_logits = Gather<axis=2>(tags, second) end_logits = Identity(start_logits)",
        dict.fromkeys(("start_logits", "end_logits"), (["batch", "length"], "tensor")),
    ),
}
_LABEL_NAMES = {"classifier": ["NEGATIVE", "POSITIVE"], "tagger": ["O", "NAME"]}


def build_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_truncation(MAX_LENGTH)
    return tokenizer


def write_encoder(path, kind="classifier", length="length"):
    head, outputs = _HEADS[kind]
    shapes = {
        name: ",".join(map(str, shape)).replace("length", str(length)) for name, (shape, _) in outputs.items()
    }
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> encoder '
        f"({', '.join(f'int64[batch,{length}] {name}' for name in INPUT_NAMES)}) => "
        f"({', '.join(f'float[{shape}] {name}' for name, shape in shapes.items())}) {{ {_ENCODER} {head} }}"
    )
    rng = np.random.default_rng(0)
    table = rng.normal(0, 0.2, (len(VOCABULARY), WIDTH))
    table[:, :3] = 0
    table[5, 0] = table[4, 1] = table[6, 2] = table[7, 2] = table[0, 0] = 1
    table[:, 3] = 1
    entity = np.zeros((WIDTH, 2))
    entity[3, 0], entity[2, 1] = 3, 6
    weights = {"table": table, "query": rng.normal(0, 0.05, (WIDTH, WIDTH)), "entity": entity}
    weights |= {"sentiment": 10 * np.eye(WIDTH, 2), "projection": np.eye(WIDTH)}
    used_names = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(array), name)
        for name, array in weights.items()
        if name in used_names
    )
    onnx.save(model, path)
    return path


def write_text_model(directory, kind="classifier", length="length"):
    """Write `source.onnx` with its manifest and tokenizer, as a run on a hub model does."""
    directory.mkdir(exist_ok=True)
    path, is_dynamic = write_encoder(directory / "source.onnx", kind, length), length == "length"

    def describe_tensor(name, shape, **fields):
        sizes = [{"batch": None, "length": 5 if is_dynamic else length}.get(size, size) for size in shape]
        axes = {1: "length"} if is_dynamic and "length" in shape else {}
        return {"name": name, "shape": sizes, "dynamic_axes": axes, **fields}

    manifest = Manifest(
        format_version=FORMAT_VERSION,
        sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
        inputs=[describe_tensor(name, ["batch", "length"], dtype="int64") for name in INPUT_NAMES],
        outputs=[
            describe_tensor(
                name, shape, dtype="float32", task=task, kind="logits" if kind in _LABEL_NAMES else "values"
            )
            for name, (shape, task) in _HEADS[kind][1].items()
        ],
    )
    build_tokenizer().save(str(directory / TOKENIZER_FILE_NAME))
    pair_encoding = "separate" if kind == "embedder" else "joint"
    TextModelSpec(
        input_names=INPUT_NAMES, pair_encoding=pair_encoding, label_names=_LABEL_NAMES.get(kind)
    ).write(directory)
    attach_tokenizer(manifest, directory, path.name)
    manifest.tokenizer.path.rename(directory / manifest.tokenizer.file)
    path.with_name("source.onnx.json").write_text(manifest.model_dump_json())
    return path


def create_reviews(count):
    """Return texts of 1 to 8 words, and 1 for each that contains "good" and not "bad"."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, count).tolist()
    fillers = (rng.choice(VOCABULARY[6:12], rng.integers(0, 8)) for _ in labels)
    return [" ".join([*words, ("bad", "good")[x]]) for words, x in zip(fillers, labels, strict=True)], labels
