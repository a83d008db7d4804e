"""`predict`, `evaluate` and `compress` take text for a file whose manifest names a tokenizer."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support.in_process import compress_in_process
from support.text_files import create_reviews, write_encoder, write_text_model

import trimkit


def read_csv_rows(model, raw):
    model.write_csv(raw, stream := io.StringIO())
    return list(csv.DictReader(io.StringIO(stream.getvalue())))


@pytest.fixture(scope="module")
def review_run(tmp_path_factory):
    directory, (texts, labels) = tmp_path_factory.mktemp("reviews"), create_reviews(300)
    table = pd.DataFrame(
        {"author": "ada", "review": texts, "label": np.array(["negative", "positive"])[labels]}
    )
    table.to_csv(directory / "reviews.csv", index=False)
    source = write_text_model(directory / "model")
    compress_in_process(source, directory / "reviews.csv", directory / "run", text="review", label="label")
    return directory, directory / "run/onnx/quantized.onnx"


def test_run_ships_the_tokenizer_and_evaluates_text(review_run):
    directory, path = review_run
    tokenizer_name = json.loads(path.with_name("quantized.onnx.json").read_text())["tokenizer"]["file"]
    assert f"onnx/{tokenizer_name}" in json.loads((directory / "run/.trimkit-files.json").read_text())

    results = trimkit.evaluate([write_encoder(directory / "bare.onnx"), path], directory / "reviews.csv")

    for artifact in results["artifacts"]:
        assert (artifact["metrics"]["accuracy"], artifact["test_samples"]) == (1, 60)
    assert results["artifacts"][1]["metrics"]["agreement"] == 1


def test_every_form_of_text_gives_the_same_scores(review_run, tmp_path):
    model, texts = trimkit.load(review_run[1]), ["the film is good", "bad", "Zürich is in good"]
    (tmp_path / "lines.txt").write_text("\n".join(texts))
    expected = np.concatenate([model.predict(text).scores for text in texts])
    table = pd.DataFrame({"note": "bad", "review": texts})

    for raw in (
        texts,
        np.array(texts),
        table,
        table["review"],
        table.to_dict("records"),
        str(tmp_path / "lines.txt"),
    ):
        prediction = model.predict(raw)
        assert prediction.labels == ["POSITIVE", "NEGATIVE", "POSITIVE"]
        np.testing.assert_allclose(prediction.scores, expected, atol=1e-6)
    assert model.predict(table, text="note").labels == ["NEGATIVE"] * 3
    assert model.predict({"input_ids": [[2, 5, 3]], "attention_mask": [[1, 1, 1]]}).labels == ["NEGATIVE"]


def test_command_reports_truncation_and_imports_no_framework(review_run, run_command):
    result = run_command("predict", review_run[1], "good film " * 100, flags=("-X", "importtime"))

    assert result.stdout.startswith("sample,prediction,NEGATIVE,POSITIVE\n0,POSITIVE,")
    assert "note: 1 of 1 samples of the input were truncated" in result.stderr
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert modules & {"tokenizers", "torch", "transformers"} == {"tokenizers"}


@pytest.mark.parametrize("length", ["length", 8])
def test_token_classifier_gives_character_offsets_without_padding(tmp_path, length):
    model, texts = trimkit.load(write_text_model(tmp_path, "tagger", length)), ["東京  in Zürich", "Ada"]

    assert [len(scores) for scores in model.predict(texts).scores] == [5, 3]
    assert [list(row.values())[:5] for row in read_csv_rows(model, texts)] == [
        ["0", "東京", "0", "2", "O"],
        ["0", "in", "4", "6", "O"],
        ["0", "Zürich", "7", "13", "NAME"],
        ["1", "Ada", "0", "3", "NAME"],
    ]


def test_answer_is_a_span_of_the_context(tmp_path):
    model = trimkit.load(write_text_model(tmp_path, "answerer"))
    pairs = [("Ada is in", "the film in Zürich is"), ("is", "Ada is")]

    assert [answer[:3] for answer in model.predict(pairs).answers] == [("Zürich", 12, 18), ("Ada", 0, 3)]
    assert read_csv_rows(model, pairs[0])[0]["answer"] == "Zürich"
    with pytest.raises(trimkit.InputError, match="pairs of a question and a context"):
        model.predict("Ada is in")


def test_embedding_pairs_give_spearman_and_lines_give_cosine(tmp_path):
    source, (texts, _) = write_text_model(tmp_path / "model", "embedder"), create_reviews(400)
    model, pairs = trimkit.load(source), list(zip(texts[:200], texts[200:], strict=True))
    vectors = model.predict(texts).outputs["sentence_embedding"]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    similarities = np.vecdot(vectors[:200], vectors[200:])
    np.testing.assert_allclose(model.predict(pairs).similarities, similarities, atol=1e-5)
    assert len(read_csv_rows(model, texts[:2])[0]) == 1 + vectors.shape[1]
    table = pd.DataFrame(pairs).assign(score=similarities.argsort().argsort() // 20)
    table.to_csv(tmp_path / "pairs.csv", header=False, index=False)

    scored = compress_in_process(source, tmp_path / "pairs.csv", tmp_path / "pairs", text=[0, 1], label=2)
    unlabeled = compress_in_process(source, texts, tmp_path / "lines")

    assert scored.artifacts[-1]["metrics"]["spearman"] > 0.95
    assert unlabeled.artifacts[-1]["outputs"]["sentence_embedding"]["primary_metric"] == "cosine"
    rows = read_csv_rows(trimkit.load(tmp_path / "pairs/onnx/quantized.onnx"), tmp_path / "pairs.csv")
    np.testing.assert_allclose([float(row["similarity"]) for row in rows], similarities, atol=0.05)


def update_manifest(model_path, **values):
    path = model_path.with_name(f"{model_path.name}.json")
    manifest = json.loads(path.read_text())
    manifest |= {key: (manifest[key] or {}) | value for key, value in values.items()}
    path.write_text(json.dumps(manifest))


def test_prompt_is_excluded_from_tokens_and_offsets(tmp_path):
    path = write_text_model(tmp_path, "tagger")
    update_manifest(path, tokenizer={"prompt": "the film "})

    prediction = trimkit.load(path).predict("in Zürich")

    assert prediction.outputs.shape[1] == 6
    assert [token[:4] for token in prediction.tokens[0]] == [("in", 0, 2, "O"), ("Zürich", 3, 9, "NAME")]


def test_model_of_joint_pairs_refuses_single_texts(tmp_path):
    path = write_text_model(tmp_path)
    schema = {"columns": ["query", "passage"], "features": [{"name": "query"}, {"name": "passage"}]}
    update_manifest(path, preprocessing={"text": schema, "inputs": {}})
    model = trimkit.load(path)

    assert model.predict(("the film", "is good")).labels == ["POSITIVE"]
    with pytest.raises(trimkit.InputError, match="compressed on pairs"):
        model.predict(["the film", "is good"])


@pytest.mark.parametrize("form", ["lists", "arrays", "series", "pairs", "arrow"])
def test_evaluate_takes_labeled_texts_in_memory(tmp_path, form):
    path, (texts, labels) = write_text_model(tmp_path), create_reviews(30)
    labels[0] = 1 - labels[0]
    names = [("negative", "positive")[label] for label in labels]
    data = {
        "lists": (texts, labels),
        "arrays": (np.array(texts), np.array(labels)),
        "series": (pd.Series(texts), pd.Series(names)),
        "pairs": ([("", text) for text in texts], names),
        "arrow": pa.table({"review": texts, "label": labels}),
    }[form]

    (artifact,) = trimkit.evaluate(path, data, label="label" if form == "arrow" else None)["artifacts"]

    assert artifact["metrics"]["accuracy"] == pytest.approx(29 / 30)


def test_dataframe_may_mix_numbers_and_strings_but_not_repeat_a_column(tmp_path):
    path, table = write_text_model(tmp_path), pd.DataFrame({"text": ["good", 7, None], "label": [1, 0, 1]})

    assert trimkit.evaluate(path, table, label="label")["artifacts"][0]["test_samples"] == 3
    with pytest.raises(trimkit.InputError, match="same name"):
        trimkit.evaluate(path, table[["text", "text", "label"]], label="label")


def test_invalid_text_input_is_rejected(tmp_path):
    path = write_text_model(tmp_path)
    (tmp_path / "reviews.jsonl").write_text('{"text": "good"}')
    with pytest.raises(trimkit.InputError, match="has no tokenizer"):
        trimkit.load(write_encoder(tmp_path / "bare.onnx")).predict(["good film"])
    for raw, message in (
        (["a", ("b", "c")], "only pairs"),
        ("absent.csv", "no such file"),
        (str(tmp_path / "reviews.jsonl"), "cannot read .* as a table"),
        ([], "no samples"),
    ):
        with pytest.raises(trimkit.InputError, match=message):
            trimkit.load(path).predict(raw)
    path.with_name("source.onnx.tokenizer.json").write_text("{}")
    with pytest.raises(trimkit.InputError, match="truncated or changed"):
        trimkit.load(path).predict("good")
    path.with_name("source.onnx.tokenizer.json").unlink()
    with pytest.raises(trimkit.InputError, match="is missing"):
        trimkit.load(path).predict("good")
