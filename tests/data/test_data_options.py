import pytest
from pydantic import ValidationError

from trimkit.options.data import DataOptions, infer_data_section


def test_serialization_round_trips():
    section = {
        "source": "builtin",
        "name": "digits",
        "split": {"test": 0.3},
        "preprocess": ["standardize", {"reshape": [8, 8, 1]}, {"resize": 16}, {"scale": 0.5}],
        "augment": [{"random_crop": {"padding": 1}}, "flip"],
    }
    assert DataOptions.model_validate(section).model_dump(mode="json", exclude_unset=True) == section


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"source": "images", "path": ".", "label": "y"}, "`label` does not belong to `source: images`"),
        ({"source": "table"}, "needs `path`"),
        ({"source": "openml", "name": "a", "id": 1}, "either `name` or `id`"),
        ({"source": "builtin", "name": "digit"}, "choose digits"),
        ({"source": "builtin", "name": "iris", "preprocess": ["standardise"]}, "standardise"),
        ({"source": "builtin", "name": "iris", "preprocess": [{"scale": 1, "resize": 2}]}, "exactly one"),
        ({"source": "builtin", "name": "iris", "split": {"group": "a"}}, "split.group"),
        ({"source": "builtin", "name": "iris", "classes": "absent.txt"}, "no such file"),
    ],
)
def test_invalid_sections_are_rejected(section, message, tmp_path):
    with pytest.raises(ValidationError, match=message):
        DataOptions.model_validate(section, context={"directory": tmp_path})


def test_source_is_inferred_from_the_path(tmp_path):
    for name in ("a.csv", "a.npz", "idx/train-images-idx3-ubyte.gz", "pets/cat/1.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    sources = [infer_data_section(tmp_path / name)["source"] for name in ("a.csv", "a.npz", "idx", "pets")]
    assert sources == ["table", "arrays", "arrays", "images"]
    section = infer_data_section(tmp_path / "a.csv")
    assert DataOptions(**section, classes="names.txt").list_user_paths() == [section["path"], "names.txt"]


def test_the_schema_describes_every_key():
    properties = DataOptions.model_json_schema()["properties"]
    assert all(properties[key]["description"] for key in DataOptions.model_fields)
