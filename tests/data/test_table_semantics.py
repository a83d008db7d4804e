"""Cells, rows and labels of a table keep their meaning, in training and in `predict`."""

import numpy as np
import pandas as pd
import pytest

from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import PreprocessingSpec
from trimkit.data.raw_inputs import read_raw_inputs

NUMERIC_TABLE = "a,b,kind\n1,10,x\n2,20,y\n3,30,x\n"
MEDIAN_ROW = [2, 20]
GERMAN_TABLE = "price;rate;release;kind\n1.200;0,5;a;x\n48.000;1,25;a;y\n950;2;a;x\n"


def list_features(data):
    return data.preprocessing.table.feature_names


@pytest.fixture
def preprocess_text(preprocess_raw, tmp_path):
    def preprocess_text(data, text):
        (tmp_path / "rows.csv").write_text(text)
        return preprocess_raw(data, tmp_path / "rows.csv").tolist()

    return preprocess_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("price;rate\n12.500;3\n", [[12500, 3]]),
        ("price\trate\n12.500\t1,500\n", [[12500, 1.5]]),
        ("12.500;3\n", [[12500, 3]]),
        ("price;rate;release\n12.500;3;2.1\n", [[12500, 3]]),
        ("price,rate\n12.500,0.25\n", [[12.5, 0.25]]),
    ],
)
def test_ambiguous_numbers_use_the_stored_decimal_mark(text, expected, load_table, preprocess_text):
    data = load_table(GERMAN_TABLE, label="kind", drop="release", is_evaluation_only=True)
    assert preprocess_text(data, text) == expected


def test_strings_in_typed_tables_use_the_stored_decimal_mark(load_table, preprocess_raw, tmp_path):
    data = load_table(GERMAN_TABLE, label="kind", drop="release", is_evaluation_only=True)
    rows = [{"price": "12.500", "rate": "0,75"}, {"price": 1.125, "rate": 2}]
    assert preprocess_raw(data, rows).tolist() == [[12500, 0.75], [1.125, 2]]
    pd.DataFrame(rows[:1]).to_parquet(tmp_path / "rows.parquet")
    assert preprocess_raw(data, tmp_path / "rows.parquet").tolist() == [[12500, 0.75]]


def test_ambiguous_point_in_a_semicolon_table_is_rejected(load_table, read_inputs):
    text = "price;kind\n48.000;x\n950;y\n"
    with pytest.raises(InputError, match=r"'48\.000' may mark decimals or thousands"):
        load_table(text, label="kind")
    assert read_inputs(
        load_table(text, label="kind", decimal=",", is_evaluation_only=True).test
    ).tolist() == [[48000], [950]]


@pytest.mark.parametrize("header", ["a,b\n", ""])
@pytest.mark.parametrize("missing_row", [",", '"",""', "?,?", "null,", "--,--", "None,n.a."])
@pytest.mark.parametrize("row_index", [0, 1, 2])
def test_predict_keeps_a_row_of_missing_values(header, missing_row, row_index, load_table, preprocess_text):
    data = load_table(NUMERIC_TABLE, label="kind", is_evaluation_only=True)
    lines, expected = ["7,70", "8,80"], [[7, 70], [8, 80]]
    lines.insert(row_index, missing_row)
    expected.insert(row_index, MEDIAN_ROW)
    assert preprocess_text(data, header + "\n".join(lines) + "\n") == expected


def test_predict_distinguishes_samples_from_titles_units_and_padding(load_table, preprocess_text):
    data = load_table(NUMERIC_TABLE, label="kind", is_evaluation_only=True)
    assert preprocess_text(data, "Survey,\n,\na,b\ncm,kg\n7,70\n\n8,80\n\n") == [[7, 70], [8, 80]]
    assert preprocess_text(data, "a,b\n,\n") == [MEDIAN_ROW]
    with pytest.raises(InputError, match="data row 1 has 'unknown'"):
        preprocess_text(data, "a,b\nunknown,unknown\n7,70\n")
    with_dashes = NUMERIC_TABLE.replace("kind\n", "kind\n-,-,-\n")
    assert (
        len(preprocess_text(load_table(with_dashes, label="kind", is_evaluation_only=True), with_dashes)) == 3
    )
    single_column = load_table(NUMERIC_TABLE, label="kind", drop="b", is_evaluation_only=True)
    assert preprocess_text(single_column, "a\n\n7\n\n8\n\n") == [[2], [7], [2], [8]]
    mixed = load_table("site,a,b,kind\nlake,1,10,x\nlake,3,30,y\n", label="kind", is_evaluation_only=True)
    assert preprocess_text(mixed, "lake,,\nlake,7,70\nlake,8,80\n") == [[1, 2, 20], [1, 7, 70], [1, 8, 80]]


@pytest.mark.parametrize("header", ["Unnamed: 0.1,Unnamed: 0,a", ",,a", "level_0,index,a", ",Unnamed: 0_x,a"])
def test_index_columns_are_not_features(header, load_table, tmp_path):
    data = load_table(f"{header},kind\n0,5,1.5,x\n1,3,2.5,y\n", label="kind", is_evaluation_only=True)
    assert list_features(data) == ["a"]
    (tmp_path / "rows.csv").write_text(f"{header}\n0,5,1.5\n")
    preprocessing = PreprocessingSpec(inputs={"input": {"shape": [1]}})
    assert next(read_raw_inputs(preprocessing, tmp_path / "rows.csv", 8))[1]["input"].tolist() == [[1.5]]


def test_a_parquet_index_is_not_a_feature_but_a_measurement_named_index_is(load_dataset, tmp_path):
    frame = pd.DataFrame({"patient": [7, 3, 5], "index": [1.33, 1.5, 2.4], "kind": list("xyx")})
    frame.set_index("patient").to_parquet(tmp_path / "table.parquet")
    assert list_features(
        load_dataset("table", path="table.parquet", label="kind", is_evaluation_only=True)
    ) == ["index"]


def test_case_variants_merge_unless_listed(load_table, load_npz):
    labels = ["SPAM", "ham", "SPAM", "spam", "Ham", "ham"]
    text = "a,kind\n" + "".join(f"1,{label}\n" for label in labels)
    for data in (
        load_table(text, label="kind", is_evaluation_only=True),
        load_npz({"x": np.ones(6), "y": labels}, is_evaluation_only=True),
    ):
        assert (data.classes, data.test.labels.tolist()) == (["ham", "SPAM"], [1, 0, 1, 1, 0, 0])
    listed = load_table(text, label="kind", classes=["Spam", "ham", "Ham"], is_evaluation_only=True)
    assert listed.test.labels.tolist() == [0, 1, 0, 0, 2, 1]


def test_an_alphabet_keeps_both_cases(load_npz):
    letters = list("ABCDEFGHIJKLabde")
    assert load_npz({"x": np.ones(len(letters)), "y": letters}, is_evaluation_only=True).classes == letters


@pytest.mark.parametrize("classes", [["007", "7", "07"], ["1.10", "1.1", "1.100"], ["1.0", "1", "2"]])
def test_numerically_equal_classes_stay_distinct_if_listed(classes, load_table, load_npz, read_inputs):
    text = "a,kind\n" + "".join(f"0.5,{name}\n" for name in reversed(classes))
    data = load_table(text, label=-1, classes=classes, is_evaluation_only=True)
    from_manifest = load_table(text, training_data=data, is_evaluation_only=True)
    arrays = load_npz({"x": np.full(3, 0.5), "y": classes[::-1]}, classes=classes, is_evaluation_only=True)
    for dataset in (data, from_manifest, arrays):
        assert (dataset.test.labels.tolist(), read_inputs(dataset.test).tolist()) == ([2, 1, 0], [[0.5]] * 3)


def test_decimal_codes_among_text_labels_stay_distinct(load_table):
    data = load_table("a,kind\n1,V45\n2,714.3\n3,714.30\n4,8\n5,8.0\n", label="kind", is_evaluation_only=True)
    assert (data.classes, data.test.labels.tolist()) == (["714.3", "714.30", "8", "V45"], [3, 0, 1, 2, 2])
