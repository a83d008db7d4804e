import gzip
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from trimkit.core.errors import InputError

PLAIN_CSV = "a,b,kind\n1.5,1000,x\n-2.25,2000,y\n3,3000,x\n"
VALUES = [[1.5, 1000], [-2.25, 2000], [3, 3000]]
DIALECTS = {
    "plain": PLAIN_CSV,
    "excel": "\ufeffsep=;\r\na;b;kind\r\n1,5;1.000;x\r\n-2,25;2.000;y\r\n3;3.000;x\r\n;;\r\n",
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "spaces": "  a     b  kind\n  1.5   1000 x\n -2.25  2000 y \n  3     3000 x\n",
    "padded": PLAIN_CSV.replace(",", " , "),
    "title": "Survey of things, 2024\n\n" + PLAIN_CSV.replace("\n", ",\n"),
    "padded title": "Survey,,\n,,\n" + PLAIN_CSV,
    "comments": "# made by hand\n" + PLAIN_CSV + "# end\n\n",
    "units": PLAIN_CSV.replace("kind\n", "kind\nm,kg,-\n"),
    "no header": PLAIN_CSV.partition("\n")[2].rstrip(),
    "thousands": 'a,b,kind\n1.5,"1,000",x\n-2.25,"2,000",y\n3,"3,000",x\n',
    "quoted commas": 'a,b,kind\n"1,5",1000,x\n"-2,25",2000,y\n3,3000,x\n',
    "row index": ",a,b,kind\n0,1.5,1000,x\n1,-2.25,2000,y\n2,3,3000,x\n",
}
MIXED_CSV = "id,size,color,kind\n" + "".join(
    f"{row},{'?' if row == 3 else row / 4},{['red', 'blue', 'NA', 'red'][row % 4]},{row % 3 + 9}\n"
    for row in range(40)
)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects_parse_to_equal_values(dialect, load_table, read_inputs):
    data = load_table(DIALECTS[dialect], label=-1, is_evaluation_only=True)
    assert read_inputs(data.test).tolist() == VALUES
    assert (data.classes, data.test.labels.tolist()) == (["x", "y"], [0, 1, 0])


def test_gzip_utf16_and_parquet(load_table, load_dataset, read_inputs, tmp_path):
    gzipped = load_table(gzip.compress(PLAIN_CSV.encode()), "t.csv.gz", label="kind", is_evaluation_only=True)
    utf16 = load_table(PLAIN_CSV.encode("utf-16"), label="kind", encoding="utf-16", is_evaluation_only=True)
    pd.DataFrame(VALUES, [7, 3, 5], ["a", "b"]).assign(kind=list("xyx")).to_parquet(tmp_path / "t.parquet")
    parquet = load_dataset("table", path="t.parquet", label="kind", is_evaluation_only=True)
    assert [read_inputs(data.test).tolist() for data in (gzipped, utf16, parquet)] == [VALUES] * 3


def test_arff_nominals_are_categories_even_when_numbers(load_table, read_inputs):
    text = (
        "% note\n@relation r\n@attribute 'the size' numeric\n@attribute doors {2,4}\n"
        "@attribute class {'a, b',c}\n@DATA\n1,2,'a, b'\n?,4,c\n3, 4, c\n"
    )
    data = load_table(text, "t.arff", label="class", is_evaluation_only=True)
    assert read_inputs(data.test).tolist() == [[1, 1, 0], [2, 0, 1], [3, 0, 1]]
    assert data.classes == ["a, b", "c"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN_CSV.replace("-2.25", "inf"), "data row 2 has 'inf' in column 'a'"),
        (PLAIN_CSV + "4,5,x\n" * 20 + "about 4,5,x\n", "data row 24 has 'about 4'"),
        (PLAIN_CSV + "4,5\n", "this one has 2: 4,5"),
        (PLAIN_CSV + "4,5,\n", "data row 4 has no label"),
        ('a,kind\n"1,234",x\n"2,500",y\n', "decimals or thousands"),
        ("a,kind\n" + "".join(f"name{row}x,y\n" for row in range(30)), "list it in `data.drop`"),
        ("a,kinds\n1,x\n2,y\n", "did you mean 'kinds'"),
        ("oops,1,2,3\n1,1,2,3\n2,1,2,3\n", "`data.header`"),
        ("a,b,kind\n", "no rows"),
        ("a,kind\n1,é\n".encode("cp1252"), "data.encoding"),
    ],
)
def test_invalid_tables_are_rejected(text, message, load_table):
    with pytest.raises(InputError, match=message):
        load_table(text, label="kind")


def test_fill_values_and_categories_are_fitted_on_the_training_split(load_table):
    data = load_table(MIXED_CSV, label="kind", drop=["id"])
    size, color = data.preprocessing.model_dump()["table"]["features"]
    assert size == {
        "name": "size",
        "fill": np.median([row / 4 for row in data.train.source_indices if row != 3]),
    }
    assert color == {"name": "color", "fill": "red", "categories": ["blue", "red"]}
    assert data.classes == ["9", "10", "11"]


def test_continuous_and_absent_labels_are_not_classes(load_table, read_inputs):
    for data, width in ((load_table(MIXED_CSV, label="id", drop="size"), 3), (load_table(MIXED_CSV), 5)):
        assert read_inputs(data.test).shape[1] == width
    for data in (load_table(MIXED_CSV.replace("?", "1"), label="size"), load_table(MIXED_CSV)):
        assert data.classes is None
        assert data.train.labels is None


def test_a_test_table_shares_the_class_list_and_columns(load_table, read_inputs, tmp_path):
    (tmp_path / "test.csv").write_text("kind,b,a\ny,20,10\n")
    data = load_table(PLAIN_CSV, label="kind", test_path="test.csv")
    assert (read_inputs(data.test).tolist(), data.test.labels.tolist()) == ([[10, 20]], [1])


def test_raw_rows_and_splits_have_equal_preprocessing(load_table, read_inputs, preprocess_raw, tmp_path):
    data = load_table(MIXED_CSV, label="kind", drop=["id"], preprocess=["standardize"])
    expected = read_inputs(data.test)
    frame = pd.read_csv(tmp_path / "table.csv").iloc[data.test.source_indices]
    features = frame[["size", "color"]]
    for rows, header in [(frame, True), (frame, False), (features, False), (features.iloc[:, ::-1], True)]:
        for count in (1, len(rows)):
            rows[:count].to_csv(tmp_path / "rows.csv", header=header, index=False)
            np.testing.assert_array_equal(preprocess_raw(data, tmp_path / "rows.csv"), expected[:count])
    for raw in (frame, frame.to_dict("records"), frame.to_dict("list"), features.to_numpy()):
        np.testing.assert_array_equal(preprocess_raw(data, raw), expected)
    np.testing.assert_array_equal(preprocess_raw(data, frame.to_dict("records")[0]), expected[:1])
    assert preprocess_raw(data, {"size": None, "color": "green"})[0, 1:].tolist() == [0, 0]
    assert preprocess_raw(data, {"size": None, "color": "Blue"})[0, 1:].tolist() == [1, 0]
    with pytest.raises(InputError, match=r"lacks columns .* color"):
        preprocess_raw(data, {"size": 1})


def test_evaluation_uses_the_stored_preprocessing_and_classes(load_table, preprocess_raw, read_inputs):
    trained = load_table(MIXED_CSV, label="kind", drop=["id"], preprocess=["standardize"])
    expected = preprocess_raw(trained, {"size": 2, "color": "blue"})
    for options in ({}, {"preprocess": ["standardize"], "label": "kind"}):
        data = load_table(
            "color,kind,size\nblue,11,2\n", is_evaluation_only=True, training_data=trained, **options
        )
        assert (data.test.labels.tolist(), len(data.train)) == ([2], 0)
        np.testing.assert_array_equal(read_inputs(data.test), expected)


def test_prediction_imports_no_training_library(load_table, tmp_path):
    data = load_table(MIXED_CSV, label="kind")
    code = (
        "import sys; from trimkit.data.raw_inputs import read_raw_inputs;"
        "from trimkit.core.preprocessing_spec import PreprocessingSpec;"
        f"list(read_raw_inputs(PreprocessingSpec(**{data.preprocessing.model_dump()!r}), 'table.csv', 8));"
        "assert not {'sklearn', 'scipy', 'torch', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("name", "options", "row_count", "class_count"),
    [
        ("magic04.data", {"label": 10}, 19020, 2),
        ("letter-recognition.data", {"label": 0}, 20000, 26),
        ("winequality-red.csv", {"label": "quality"}, 1599, 6),
        ("bank-additional.csv", {"label": "y"}, 4119, 2),
        ("breast-cancer-wisconsin.data", {"label": 10, "drop": [0], "header": False}, 699, 2),
        ("credit-g.arff", {"label": "class"}, 1000, 2),
        ("penguins.csv", {"label": "species"}, 344, 3),
    ],
)
def test_published_tables(
    name, options, row_count, class_count, assets, load_dataset, read_inputs, preprocess_raw
):
    path = assets / "data" / "tables" / name
    data = load_dataset("table", ["standardize"], path=str(path), **options)
    assert (len(data.train) + len(data.validation) + len(data.test), len(data.classes)) == (
        row_count,
        class_count,
    )
    np.testing.assert_array_equal(
        preprocess_raw(data, path)[data.test.source_indices], read_inputs(data.test)
    )
