"""The cache tracks files that a factory reads without Python's `open`."""

import sqlite3

import h5py
import numpy as np
import pandas as pd
import pytest

from trimkit.core import user_code
from trimkit.pipeline.cache.file_tracking import track_file_reads
from trimkit.pipeline.cache.store import Cache
from trimkit.pipeline.planning.task import Task

FACTORY = """\
import os, sqlite3, subprocess
from pathlib import Path
import h5py, numpy as np, pandas as pd, pyarrow as pa, pyarrow.parquet as pq

ROOT = Path(__file__).parent

def load(stem="values"):
    return int({expression})
"""
EXPRESSIONS = {
    "hdf5": 'h5py.File(mode="r", name=ROOT / f"{stem}.h5")["x"][0]',
    "parquet": 'pq.read_table(os.path.join(ROOT, stem + ".parquet"))["x"][0].as_py()',
    "parquet directory": 'pd.read_parquet(ROOT / "shards")["x"].sum()',
    "native positional": 'pa.memory_map(f"{ROOT}/{stem}.bin").read()[0]',
    "native keyword": 'pa.memory_map(mode="r", path=str(ROOT / f"{stem}.bin")).read()[0]',
    "memmap": 'np.memmap(ROOT / f"{stem}.bin")[0]',
    "sqlite": 'sqlite3.connect(f"file:{ROOT}/{stem}.db?mode=ro", uri=True)'
    '.execute("select x from t").fetchone()[0]',
    "subprocess": 'subprocess.check_output(f"cat {ROOT}/{stem}.bin", shell=True)[0]',
}


def write_files(directory, value, database):
    with h5py.File(directory / "values.h5", "w") as file:
        file["x"] = [value]
    (directory / "shards").mkdir(exist_ok=True)
    for name in ("values.parquet", f"shards/{value}.parquet"):
        pd.DataFrame({"x": [value]}).to_parquet(directory / name)
    np.uint8([value]).tofile(directory / "values.bin")
    database.execute("update t set x = ?", (value,))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("reader", EXPRESSIONS)
def test_a_changed_file_invalidates_the_entry(reader, tmp_path):
    (code_path := tmp_path / "factory.py").write_text(FACTORY.format(expression=EXPRESSIONS[reader]))
    # While this connection is open, an update changes only the write-ahead log.
    database = sqlite3.connect(tmp_path / "values.db", autocommit=True)
    database.executescript("pragma journal_mode = wal; create table t (x); insert into t values (0)")
    write_files(tmp_path, 1, database)
    cache, task = Cache(), Task("source:run", "", {"reader": reader}, files=(str(code_path),))
    key = cache.compute_key(task, {})
    with cache.open_attempt(key) as (output, _):
        with (
            user_code.prefer_original_source(None),
            track_file_reads({}, list(task.files), cache.root) as reads,
        ):
            assert user_code.import_object(f"{code_path}:load")() == 1
        user_code.unload_modules()
        cache.commit_entry(key, task, output, [], reads)

    (tmp_path / "unrelated.txt").write_text("not read")
    assert Cache().find_entry(key, task)
    write_files(tmp_path, 2, database)
    assert Cache().find_entry(key, task) is None
    database.close()
