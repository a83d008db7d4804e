"""Tables of text keep every cell verbatim, and their labels map onto the model's label names."""

import pytest
from support.text_files import VOCABULARY, write_text_model

from trimkit.api.notes import capture_notes
from trimkit.core.errors import InputError
from trimkit.core.manifest import read_manifest
from trimkit.data.dataset import Dataset
from trimkit.data.prepare import prepare_dataset
from trimkit.data.text.raw_text import read_raw_text
from trimkit.options.data import DataOptions


@pytest.mark.parametrize(
    ("name", "content", "selectors", "expected"),
    [
        ("raw.tsv", 'text\ty\n"a" b\t0\n"open\t1\nc, d\t0\n', ["text"], ['"a" b', '"open', "c, d"]),
        ("unbalanced.tsv", 'text\ty\n"a b\t0\nc\t1\nd"\t0\n', ["text"], ['"a b', "c", 'd"']),
        ("quoted.tsv", 'text\ty\n"""a"" b"\t0\n"c\nd"\t1\n', ["text"], ['"a" b', "c\nd"]),
        ("markers.csv", "id,text\n1,NA\n2,\n3,007\n4,# a; b\n", ["TEXT"], ["NA", "", "007", "# a; b"]),
        ("headerless.csv", 'a b,"c, d",2.5\ne f,g h,3\n', [0, 1], [("a b", "c, d"), ("e f", "g h")]),
        ("words.csv", "a b,c d\ne f,g h\n", [0, 1], [("a b", "c d"), ("e f", "g h")]),
        ("indices.csv", "review text,score\na b,1\nc,0\n", [0], ["a b", "c"]),
        ("one_column.csv", "review\na, b\nc; d, e\n", [], ["a, b", "c; d, e"]),
        ("inferred.csv", "\ufeffid;text\r\n1;Zürich 東京\r\n2;b\r\n", [], ["Zürich 東京", "b"]),
        ("spaces.csv", 'id,text\n1,  a b \n2,"c, d"\n', ["text"], ["  a b ", "c, d"]),
        ("spaces.tsv", 'id\ttext\n1\t a\n2\t"b"\n', ["text"], [" a", "b"]),
        ("padded_header.csv", 'id, text\n1, "a"\n2, b\n', ["text"], ["a", "b"]),
        ("padded_rows.csv", 'id,text\n1, "a, b"\n2, "c"\n', ["text"], ["a, b", "c"]),
        ("multiline.csv", 'text,y\n"a, b\nc",0\nd,1\n', ["text"], ["a, b\nc", "d"]),
        ("one_tab.csv", "review\na\tb\nc\nd e\n", [], ["a\tb", "c", "d e"]),
        ("lines.txt", 'title\n"a", b\n\nc\u2028d\n', [], ["title", '"a", b', "", "c\u2028d"]),
    ],
)
def test_text_cells_are_read_verbatim(tmp_path, name, content, selectors, expected):
    (tmp_path / name).write_bytes(content.encode())

    actual = read_raw_text(tmp_path / name, selectors, None, expects_pairs=False)

    assert actual == [sample if isinstance(sample, tuple) else (sample,) for sample in expected]


def prepare_text(directory, content, name="data.csv", has_tokenizer=True, **keys):
    (directory / name).write_text(content)
    options, notes = DataOptions(source="table", path=str(directory / name), **keys), []
    manifest = read_manifest(write_text_model(directory / "model")) if has_tokenizer else None
    with capture_notes(notes.append):
        prepare_dataset(options, directory / "data", manifest=manifest, is_evaluation_only=True)
    return Dataset.open(directory / "data"), notes


@pytest.mark.parametrize("labels", [("1", "0", "1"), ("positive", "Negative", "POSITIVE")])
def test_labels_map_onto_label_names_and_notes_count_truncated_and_missing_text(tmp_path, labels):
    rows = map(",".join, zip(("Zürich is good", "", "bad " * 30), labels, strict=True))

    data, notes = prepare_text(tmp_path, "\n".join(["text,label", *rows]), text="text", label="label")

    assert (data.classes, data.test.labels.tolist()) == (["NEGATIVE", "POSITIVE"], [1, 0, 1])
    assert data.test.input_shapes["input_ids"].ravel().tolist() == [5, 2, 12]
    (token_ids,) = data.test.load_batch([0])["input_ids"]
    assert [VOCABULARY[index] for index in token_ids] == ["[CLS]", "zürich", "is", "good", "[SEP]"]
    assert [note[:6] for note in notes] == ["1 of 3"] * 2
    assert "truncated" in notes[0]
    assert "missing" in notes[1]


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("text,y\na,0\n", {"text": "text", "has_tokenizer": False}, "has no tokenizer"),
        ("one\nthe film\nthe film is good\n", {"name": "a.txt", "has_tokenizer": False}, "has no tokenizer"),
        ("text,y\na,0\n", {"text": "txet"}, "did you mean 'text'"),
        ("title,body\na b,c d\n", {}, "--text"),
        ("text,y\na,neutral\n", {"text": "text", "label": "y"}, "'neutral'.*NEGATIVE, POSITIVE"),
        ("text,y\na, b,0\n", {"text": "text"}, "has 2 cells, but this one has 3"),
        ("text,y\n", {"text": "text"}, "no rows"),
    ],
)
def test_invalid_text_data_is_rejected(tmp_path, content, keys, message):
    with pytest.raises(InputError, match=message):
        prepare_text(tmp_path, content, **keys)
