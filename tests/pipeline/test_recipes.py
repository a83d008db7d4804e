"""Recipe validation and planning, as docs/recipes.md specifies them. No test starts a worker."""

import contextlib
import copy
import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trimkit
from trimkit.adapters import get_frameworks
from trimkit.pipeline.planning.file_tasks import plan_tasks
from trimkit.pipeline.recipe.document import RecipeDocument, format_yaml
from trimkit.pipeline.recipe.lineage import Lineage
from trimkit.pipeline.recipe.schema import dump_resolved_recipe, expand_matrix, parse_recipe

RECIPE = """\
frameworks: [torch]
data:
  source: builtin
  name: digits
model: {architecture: mlp}
stages:
  - stage: train
    name: dense
    epochs: 3
    learning_rate: 1e-4
  - {stage: prune, name: sparse, sparsity: 0.75}
  - {stage: quantize, name: sparse-int8}
  - {stage: quantize, name: dense-int8, from: dense}
  - {stage: export}
  - {stage: evaluate, require: {max_drop: 1.0}}
"""
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(15))


@pytest.fixture(scope="module")
def document(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "r.yaml"
    path.write_text(RECIPE)
    return RecipeDocument.from_file(path)


def get_error_message(tmp_path, text, *settings):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(trimkit.InputError) as caught:
        trimkit.run(tmp_path / "r.yaml", tmp_path / "out", settings)
    assert not (tmp_path / "out").exists()
    return str(caught.value).replace(f"{tmp_path}/", "")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs", "epoch", "r.yaml:9: stages.0.epoch: unknown key; did you mean 'epochs'?"),
        ("model:", "modle:", "r.yaml:5: modle: unknown key; did you mean 'model'?"),
        (
            "{max_drop",
            "{maxdrop",
            "r.yaml:15: stages.5.require.maxdrop: unknown key; did you mean 'max_drop'?",
        ),
        (
            "stage: prune",
            "stage: purne",
            "r.yaml:11: stages.1.stage: 'purne' is not valid; did you mean 'prune'?",
        ),
        (
            "stage: prune, name: sparse",
            "name: sparse, stag: prune",
            "stages.1.stag: unknown key; did you mean 'stage'?",
        ),
        ("stage: prune, name: sparse, ", "", "r.yaml:11: stages.1.stage: this key is required"),
        ("epochs: 3", "epochs: '3'", "r.yaml:9: stages.0.epochs: should be a valid integer, not '3'"),
        ("0.75", "75", "r.yaml:11: stages.1.sparsity: should be less than 1, not 75"),
        (
            "from: dense",
            "from: dens",
            "r.yaml:13: stages.3.from: no earlier stage makes 'dens'; did you mean 'dense'?",
        ),
        ("from: dense", "from: sparse-int8", "'sparse-int8' is quantized; name a float model"),
        (
            "name: dense-int8",
            "name: Dense",
            "r.yaml:13: stages.3.name: there is already a model called 'Dense'",
        ),
        ("name: dense-int8", "name: ../up", "'../up' cannot be a file name"),
        ("[torch]", "[pytorch]", "r.yaml:1: frameworks: 'pytorch' is not a framework; did you mean 'torch'?"),
        ("architecture: mlp", "file: no.keras", "r.yaml:5: model.file: no such file or directory: no.keras"),
        ("epochs: 3", "epochs: 3\n    epochs: 4", "r.yaml:10: not valid YAML: found duplicate key"),
        ("epochs: 3", "epochs: !!python/name:os.getcwd ''", "must be plain YAML, with no tag"),
        (
            "{stage: export}",
            "{stage: export, c_array: true}",
            "r.yaml:14: stages.4.c_array: this needs `tflite`",
        ),
        ("{stage: export}", "{stage: export}\n  - {stage: prune}", "no `export` stage follows 'prune'"),
        (RECIPE, "- a list", "r.yaml must hold keys such as"),
        (RECIPE, "", "r.yaml must hold keys such as"),
    ],
)
def test_error_names_the_location_and_cause(tmp_path, old, new, message):
    assert message in get_error_message(tmp_path, RECIPE.replace(old, new))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "stages.dense.epoch=2",
            "--set stages.dense.epoch: stages.0.epoch: unknown key; did you mean 'epochs'?",
        ),
        ("stages.dens.epochs=2", "no item is named 'dens'; did you mean 'dense'?"),
        ("stages.dense.epochs.x=2", "`stages.0.epochs` has no keys"),
        ("seed", "write it as KEY=VALUE"),
        ("seed=[", "--set seed:1: not valid YAML"),
        ("data=null", "needs labeled `data`"),
    ],
)
def test_error_names_the_invalid_setting(tmp_path, setting, message):
    assert message in get_error_message(tmp_path, RECIPE, setting)


@pytest.mark.parametrize(
    "text",
    [
        RECIPE + "#" * 300_000,
        "a: " + "[" * 30 + "]" * 30,
        "a: " + "[" * 5000 + "]" * 5000,
        "a: &a [*a]",
        ALIAS_BOMB,
        ALIAS_BOMB + "a15: *a15",
        RECIPE + f"matrix: {{seed: {list(range(40))}, stages.dense.epochs: {list(range(40))}}}",
    ],
    ids=["bytes", "nesting", "endless nesting", "cycle", "aliases", "aliases in an error", "matrix"],
)
def test_limits(tmp_path, text):
    assert "over the limit of" in get_error_message(tmp_path, text)


def test_a_missing_extra_is_named_before_any_work(tmp_path, monkeypatch):
    extras = {"tflite": ("a_module_that_is_not_installed", "torch-tflite")}
    monkeypatch.setitem(
        get_frameworks(), "torch", dataclasses.replace(get_frameworks()["torch"], extras=extras)
    )
    message = get_error_message(tmp_path, RECIPE, "stages.export.formats=[tflite]")
    assert 'pip install ".[torch-tflite]" && pip install --no-deps litert-torch==' in message


def test_settings(document):
    def apply_settings(*settings):
        return document.with_settings(settings).values

    assert apply_settings()["stages"][0]["learning_rate"] == 0.0001
    assert apply_settings("stages.dense.learning_rate=3e-2")["stages"][0]["learning_rate"] == 0.03
    assert (
        apply_settings("stages.prune.epochs=2", "stages.1.l1=1")["stages"][1].items()
        >= {"epochs": 2, "l1": 1}.items()
    )
    assert apply_settings("data={source: builtin}")["data"] == {"source": "builtin"}
    assert apply_settings("data.split.test=0.5")["data"]["split"] == {"test": 0.5}
    assert "epochs" not in apply_settings("stages.dense.epochs=null")["stages"][0]
    assert len(apply_settings("stages.sparse=null")["stages"]) == 5
    assert apply_settings("data.split.test=null") == document.values
    assert apply_settings("matrix.stages.dense.epochs=[1, 2]")["matrix"] == {"stages.dense.epochs": [1, 2]}
    assert apply_settings("matrix.seed=[1, 2]", "seed=3").items() >= {"matrix": {}, "seed": 3}.items()


def test_paths_resolve_against_the_recipe_and_overrides_against_the_working_directory(
    document, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for directory in (tmp_path, document.base_directory):
        (directory / "t.csv").touch()
    section = {"source": "table", "path": "t.csv"}
    assert parse_recipe(document.with_value("data", section, "")).options.data.path == str(
        document.base_directory / "t.csv"
    )
    assert parse_recipe(document.with_settings({"data": section})).options.data.path == str(
        tmp_path / "t.csv"
    )


def test_parents_baselines_and_inherited_keys(document):
    stages = [
        {"stage": "train", "name": "dense", "epochs": 3, "batch_size": 8},
        {"stage": "prune", "name": "sparse", "epochs": 1},
        {"stage": "quantize", "name": "int8"},
        {"stage": "quantize", "name": "qat", "mode": "qat"},
        {"stage": "prune", "name": "scratch", "from": "source"},
        {"stage": "train", "name": "longer", "from": "dense", "epochs": 9},
        {"stage": "prune", "name": "last"},
        {"stage": "evaluate", "require": {"max_drop": 1}},
    ]
    lineage = Lineage(parse_recipe(document.with_settings({"stages": stages})))
    derived_models = list(lineage.models.values())[1:]
    actual = {
        model.name: (model.parent.name, model.baseline and model.baseline.name, model.options.get("epochs"))
        for model in derived_models
    }
    assert actual == {
        "dense": ("source", None, 3),
        "sparse": ("dense", "dense", 1),
        "int8": ("sparse", "dense", None),
        "qat": ("sparse", "dense", 3),
        "scratch": ("source", "dense", 3),
        "longer": ("dense", "dense", 9),
        "last": ("longer", "longer", 9),
    }
    assert lineage.models["last"].options["batch_size"] == 8 and lineage.models["scratch"].teacher is None
    assert lineage.exports[0][1] == derived_models
    assert [model.name for model in lineage.requirements[0][1]] == ["int8", "qat", "scratch", "last"]


def test_sweep_plans_shared_tasks_once(document):
    def list_task_functions(combination_count):
        sparsities = [(number + 1) / 100 for number in range(combination_count)]
        recipe = parse_recipe(document.with_settings({"matrix": {"stages.sparse.sparsity": sparsities}}))
        return [task.function for task in plan_tasks(expand_matrix(recipe)).tasks]

    one, two, many = list_task_functions(1), list_task_functions(2), list_task_functions(60)
    assert many.count("train.stage:run") == 1 and many.count("prune.stage:run") == 60
    assert len(many) == len(one) + 59 * (len(two) - len(one))


def test_long_matrix_values_get_distinct_directories(document):
    patterns = [["é" * 300 + suffix] for suffix in "ab"]
    recipe = parse_recipe(document.with_settings({"matrix": {"stages.sparse.exclude": patterns}}))
    names = {recipe.subdirectory.encode() for recipe in expand_matrix(recipe)}
    assert len(names) == 2 and max(map(len, names)) < 255


WORDS = st.sampled_from(
    ["dense", "source", "train", "export", "mlp", "onnx", "qat", "none", "1e-4", "a:b", ""]
)
KEYS = st.sampled_from(
    ["stage", "name", "from", "epochs", "step", "source", "scale", "seed", "models", "x.y"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | WORDS | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
SETTING_KEYS = st.sampled_from(
    [
        "name",
        "seed",
        "frameworks",
        "matrix",
        "matrix.seed",
        "matrix.model",
        "data",
        "data.name",
        "data.preprocess",
        "data.classes",
        "data.path",
        "model",
        "model.hidden",
        "model.weights",
        "stages",
        "stages.0",
        "stages.dense.name",
        "stages.dense.schedule",
        "stages.dense.teacher",
        "stages.sparse.from",
        "stages.sparse.pattern",
        "stages.sparse-int8.mode",
        "stages.export.from",
        "stages.export.formats",
        "stages.evaluate.require",
        "stages.evaluate.require.models",
    ]
)


@settings(max_examples=200)
@given(SETTING_KEYS, VALUES)
def test_any_setting_raises_input_error_or_round_trips(document, key, value):
    before = copy.deepcopy(document.values)
    graph = None
    with contextlib.suppress(trimkit.InputError):
        recipe = parse_recipe(document.with_settings({key: value}))
        graph = plan_tasks(combinations := expand_matrix(recipe))
    assert document.values == before
    if graph:
        saved = document.base_directory / "saved.yaml"
        saved.write_text(format_yaml(dump_resolved_recipe(recipe, combinations)), encoding="utf-8")
        reloaded_graph = plan_tasks(expand_matrix(parse_recipe(RecipeDocument.from_file(saved))))
        assert [(task.label, task.options) for task in reloaded_graph.tasks] == [
            (task.label, task.options) for task in graph.tasks
        ]


@settings(max_examples=100)
@given(st.integers(0, len(RECIPE)), st.text("[]{}:-,&*!?|>#'\"\n\t <=%\0é", min_size=1, max_size=4))
def test_corrupted_yaml_is_valid_or_raises_input_error(document, offset, insertion):
    path = document.base_directory / "damaged.yaml"
    path.write_text(RECIPE[:offset] + insertion + RECIPE[offset:], encoding="utf-8")
    try:
        assert plan_tasks([parse_recipe(RecipeDocument.from_file(path))]).artifacts
    except trimkit.InputError as error:
        assert str(error).startswith(str(path))
