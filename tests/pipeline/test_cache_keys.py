"""A cache key depends on content and options, not on names, paths or key order."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimkit.core.errors import StageError
from trimkit.pipeline.cache.store import Cache, CacheEntry
from trimkit.pipeline.planning.file_tasks import plan_tasks
from trimkit.pipeline.planning.task import Task
from trimkit.pipeline.recipe.document import RecipeDocument
from trimkit.pipeline.recipe.schema import parse_recipe

CHAIN = ["data:run", "source:run", "train.stage:run", "prune.stage:run", "quantize.stage:run"]
EDITS = {
    "data.split.seed": ("data:run", st.integers(0, 3)),
    "seed": ("source:run", st.integers(0, 3)),
    "stages.0.learning_rate": ("train.stage:run", st.sampled_from([1e-3, 1e-4, 1.0000001e-4])),
    "stages.1.sparsity": ("prune.stage:run", st.sampled_from([0.5, 0.75, 0.9])),
    "stages.2.calibration_samples": ("quantize.stage:run", st.integers(1, 4)),
}
NAMES = st.lists(st.from_regex(r"m[a-z0-9]{1,6}", fullmatch=True), min_size=3, max_size=3, unique=True)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("keys")


def compute_keys(path, settings=(), names="abc", order=iter):
    stages = [
        {"stage": kind, "name": name}
        for kind, name in zip(("train", "prune", "quantize"), names, strict=True)
    ]
    data = dict(order([("source", "table"), ("path", str(path)), ("label", 0)]))
    values = {"frameworks": ["torch"], "data": data, "model": {"architecture": "mlp"}, "stages": stages}
    cache, entries = Cache(), {}
    for task in plan_tasks([parse_recipe(RecipeDocument.from_values(values).with_settings(settings))]).tasks:
        key = cache.compute_key(task, {name: entries[source] for name, source in task.inputs.items()})
        entries[task] = CacheEntry(path, key, [])
    digests = {task.function: entry.digest for task, entry in entries.items()}
    return [digests[function] for function in CHAIN]


@given(st.data(), st.sampled_from(list(EDITS)))
def test_an_edit_changes_its_stage_and_later_ones_only(directory, data, key):
    (path := directory / "edit.csv").write_text("1,2")
    function, values = EDITS[key]
    first, second = data.draw(values), data.draw(values)
    is_equal = [
        a == b
        for a, b in zip(compute_keys(path, {key: first}), compute_keys(path, {key: second}), strict=True)
    ]
    assert is_equal == [first == second or index < CHAIN.index(function) for index in range(len(CHAIN))]


@given(NAMES, st.binary(max_size=20))
def test_key_ignores_names_paths_and_order(directory, names, content):
    first_path, second_path = directory / "here.csv", directory / f"{names[0]}.csv"
    for path in (first_path, second_path):
        path.write_bytes(content)
    assert compute_keys(first_path) == compute_keys(second_path, {"name": names[1]}, names, reversed)


@given(st.binary(min_size=1, max_size=20), st.integers(0, 159))
def test_key_detects_a_bit_flip_with_unchanged_size_and_timestamp(directory, content, bit):
    (path := directory / "bit.csv").write_bytes(content)
    before, file_stat, changed = compute_keys(path), path.stat(), bytearray(content)
    changed[bit // 8 % len(content)] ^= 1 << bit % 8
    path.write_bytes(changed)
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    assert not set(before) & set(compute_keys(path))


def test_a_file_that_changes_while_it_is_read_leaves_no_entry(tmp_path):
    (path := tmp_path / "data.csv").write_text("old")
    cache, task = Cache(), Task("data:run", "", files=(str(path),))
    key = cache.compute_key(task, {})
    path.write_text("new")
    with cache.open_attempt(key) as (output, _), pytest.raises(StageError, match="changed while"):
        cache.commit_entry(key, task, output, [], [])
    assert cache.find_entry(key, task) is None
