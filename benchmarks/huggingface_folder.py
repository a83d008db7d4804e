"""Checks that `formats: [huggingface]` gives trimkit's outputs in sentence-transformers and Optimum.

optimum-onnx needs transformers 4, so the peers are installed apart, and share only PyTorch and onnxruntime:

    pip install --no-deps --target PEERS "sentence-transformers<6" "optimum<2.2" optimum-onnx \
        "transformers<4.58" "tokenizers<0.23" "huggingface_hub<1" requests urllib3 charset_normalizer
    python benchmarks/huggingface_folder.py PEERS [MODEL ...]
"""

import argparse
import itertools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from common import create_workspace

import trimkit

DEFAULT_MODELS = (
    "hf:sentence-transformers/all-MiniLM-L6-v2",
    "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)
TEXTS = ["good", "the plot was very poor", "a great film", "the film was fine, the plot was very very bad"]
CALIBRATION_TEXTS = [" ".join(texts) for texts in itertools.product(TEXTS, repeat=3)]
FILE_NAMES = {"source": "model.onnx", "quantized": "model_quantized.onnx"}
MAX_RELATIVE_ERROR = 1e-3


def predict_with_peers(peer_directory: Path, directory: Path, file_name: str) -> dict[str, np.ndarray]:
    """Run `TEXTS` as one padded batch. This process must not have imported transformers from elsewhere."""
    sys.path.insert(0, str(peer_directory))
    if (directory / "modules.json").exists():
        from sentence_transformers import SentenceTransformer

        arguments = {"file_name": f"onnx/{file_name}", "export": False}
        model = SentenceTransformer(str(directory), backend="onnx", model_kwargs=arguments)
        return {"sentence_embedding": model.encode(TEXTS)}
    from optimum.onnxruntime import ORTModelForSequenceClassification
    from transformers import AutoTokenizer

    model = ORTModelForSequenceClassification.from_pretrained(
        directory, subfolder="onnx", file_name=file_name
    )
    inputs = AutoTokenizer.from_pretrained(directory)(TEXTS, padding=True, return_tensors="pt")
    return {"logits": model(**inputs).logits.numpy()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peers", type=Path, help="the --target directory of the peers")
    parser.add_argument("models", nargs="*", default=DEFAULT_MODELS, help="embedding models or classifiers")
    arguments, errors = parser.parse_args(), []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer_process:
        for index, model in enumerate(arguments.models):
            output_directory = create_workspace("huggingface_folder") / str(index)
            trimkit.compress(model, CALIBRATION_TEXTS, format="huggingface", out=output_directory, quiet=True)
            for model_name, file_name in FILE_NAMES.items():
                call = arguments.peers.resolve(), output_directory / "torch/quantized", file_name
                ((name, actual),) = peer_process.submit(predict_with_peers, *call).result().items()
                outputs = trimkit.load(output_directory / f"torch/{model_name}.onnx").predict(TEXTS).outputs
                expected = np.asarray(outputs[name] if isinstance(outputs, dict) else outputs)
                errors.append(np.abs(actual - expected).max() / np.abs(expected).max())
                print(f"{model} {file_name} {name}: relative error {errors[-1]:.1e}", flush=True)
    if not max(errors) <= MAX_RELATIVE_ERROR:
        sys.exit(f"The largest relative error, {max(errors):.1e}, exceeds {MAX_RELATIVE_ERROR:.0e}.")


if __name__ == "__main__":
    main()
