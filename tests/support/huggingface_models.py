"""Saves tiny Hugging Face models with random weights, so that tests need no download."""

import json

import torch
import transformers
from safetensors.torch import save_file

WORDS = ["good", "great", "fine", "bad", "awful", "poor", "the", "a", "film", "plot", "was", "very"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
WIDTH, MAX_POSITIONS = 16, 48
_SIZES = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "initializer_range": 0.3,
}


def save_text_model(directory, class_name="BertForSequenceClassification", **settings):
    """Return the transformers model, in inference mode."""
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    defaults = {"vocab_size": len(VOCABULARY), "max_position_embeddings": MAX_POSITIONS, "pad_token_id": 0}
    model = model_class(model_class.config_class(**_SIZES | defaults | settings)).eval()
    model.save_pretrained(directory)
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    return model


def save_sentence_model(directory, pooling=None, class_name="BertModel", **settings):
    """Save an encoder with Pooling, Dense and Normalize. Return it and the dense layer."""
    model, dense = save_text_model(directory, class_name, **settings), torch.nn.Linear(WIDTH, 8)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    activation = "torch.nn.modules.activation.Tanh"
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
            for index, (name, path) in enumerate(paths.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": False},
        "1_Pooling/config.json": {"word_embedding_dimension": WIDTH}
        | (pooling or {"pooling_mode_mean_tokens": True}),
        "2_Dense/config.json": {"in_features": WIDTH, "out_features": 8, "activation_function": activation},
    }
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(json.dumps(content))
    save_file(dense.state_dict(prefix="linear."), directory / "2_Dense/model.safetensors")
    return model, dense


def save_image_model(directory, processor, label_names):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        **_SIZES, image_size=32, patch_size=8, id2label=dict(enumerate(label_names))
    )
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
