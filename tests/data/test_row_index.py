import numpy as np
import pandas as pd
import pytest

from trimkit.core.errors import InputError
from trimkit.data.raw_inputs import read_raw_inputs

RNG = np.random.default_rng(0)
FRAMES = {
    "floats": pd.DataFrame(RNG.normal(size=(60, 3)).round(3), columns=list("abc")),
    "integers": pd.DataFrame(
        {"a": RNG.permutation(60) + 20, "b": RNG.integers(900, 999, 60), "c": RNG.integers(0, 2, 60)}
    ),
    "text": pd.DataFrame({"a": RNG.permutation(60), "b": ["p", "q"] * 30, "c": RNG.integers(0, 2, 60)}),
}
LABELS = np.arange(60) % 2


def read_rows(data, text, path):
    path.write_text(text)
    batches = read_raw_inputs(data.preprocessing, path, 100, classes=data.classes)
    return next(batches)[1]["input"]


@pytest.mark.parametrize("name", FRAMES)
@pytest.mark.parametrize("rows", [range(60), [41, 7, 30, 12], [5]])
def test_headerless_rows_with_an_index_or_a_label(name, rows, load_table, tmp_path):
    frame = FRAMES[name].assign(y=LABELS)
    data, frame, path = (
        load_table(frame.to_csv(index=False), label="y"),
        frame.iloc[rows],
        tmp_path / "rows.csv",
    )
    expected = read_rows(data, frame.to_csv(index=False), path)
    for text in (
        frame[list("abc")].to_csv(header=False),
        frame.to_csv(header=False),
        frame.to_csv(header=False, index=False),
    ):
        np.testing.assert_array_equal(read_rows(data, text, path), expected)


def test_ambiguous_first_column_is_rejected(load_table, tmp_path):
    frame = pd.DataFrame(RNG.integers(0, 9, (60, 3)), columns=list("abc")).assign(y=LABELS)
    data = load_table(frame.to_csv(index=False), label="y")
    with pytest.raises(InputError, match="may be 'a' or a row index"):
        read_rows(data, "7,2,3,1\n2,6,2,1\n", tmp_path / "rows.csv")


@pytest.mark.parametrize("options", [{}, {"sep": " ", "quoting": 2}, {"sep": "\t"}])
@pytest.mark.parametrize("index", [range(1, 61), [f"car {number}" for number in range(60)]])
def test_header_without_an_index_cell(options, index, load_table, read_inputs, tmp_path):
    frame = FRAMES["floats"].assign(y=LABELS).set_axis(index)
    text = frame.to_csv(index_label=False, **options)
    data = load_table(text, label="y", is_evaluation_only=True)
    np.testing.assert_allclose(read_inputs(data.test), FRAMES["floats"], rtol=1e-6)
    np.testing.assert_array_equal(data.test.labels, LABELS)
    np.testing.assert_allclose(read_rows(data, text, tmp_path / "rows.csv"), FRAMES["floats"], rtol=1e-6)


def test_trailing_delimiter_on_data_rows_is_not_an_index(load_table, read_inputs):
    data = load_table("a,b,y\n1,5,p,\n2,6,q,\n", label="y", is_evaluation_only=True)
    assert read_inputs(data.test).tolist() == [[1, 5], [2, 6]]
