import io
import statistics
import subprocess
import sys

from rich.console import Console
from support.report_fixtures import create_run

from trimkit.report.rows import select_best_artifacts
from trimkit.report.table import print_table


def render_table(results, width=80):
    stream = io.StringIO()
    print_table(results, Console(file=stream, width=width))
    return stream.getvalue()


def test_sweep_fits_80_columns_with_mean_and_std(tmp_path):
    branches = [
        {"stages.sparse.sparsity": sparsity, "seed": seed} for sparsity in (0.5, 0.9) for seed in (1, 2, 3)
    ]
    results = create_run(tmp_path, branches=branches)
    for artifact in results["artifacts"]:
        artifact["model"] += "-with-a-very-long-name" * (artifact["model"] == "sparse")
    text = render_table(results)
    accuracies = [100 * artifact["metrics"]["accuracy"] for artifact in results["artifacts"][0:18:6]]
    first_row = next(line for line in text.splitlines() if line.startswith("dense"))
    assert f"{statistics.mean(accuracies):.2f}%±{statistics.stdev(accuracies):.2f}" in first_row
    assert text.count("\ndense") == 4 and "sparsity=0.9" in text
    assert max(map(len, text.splitlines())) <= 80 and "…" not in text
    assert "AUC" in render_table(results, 160)


def test_recommended_artifacts_meet_the_requirements(tmp_path):
    results = create_run(tmp_path)
    assert "Smallest: keras/sparse-int8.tflite" in render_table(results)
    assert "Fastest: torch/sparse-int8.onnx" in render_table(results)
    results["artifacts"][2]["missed"] = ["too inaccurate"]
    assert "Smallest and fastest: torch/sparse-int8.onnx" in render_table(results)
    assert "sparse-int8 !" in render_table(results)
    results["artifacts"][0]["test_digest"] = "other"
    assert "Smallest" not in render_table(results)


def test_markup_and_control_characters_are_escaped(tmp_path):
    results = create_run(tmp_path, branches=[{"note": "[/red]:smile:"}])
    results["artifacts"][2].update(model="[bold]a\x1b[2J", path="[link=x]\x07")
    text = render_table(results)
    assert "[bold]a\\x1b[2J" in text and "[/red]:smile:" in text and "[link=x]\\x07" in text


def test_table_imports_no_numpy_matplotlib_or_jinja():
    code = "import sys, trimkit.report.table; assert not {'numpy', 'matplotlib', 'jinja2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_inaccurate_file_is_not_recommended_however_small():
    def create_artifact(name, size, accuracy):
        return {
            "path": name,
            "bytes": size,
            "latency_ms": None,
            "missed": [],
            "metrics": {"accuracy": accuracy},
        }

    inaccurate, accurate, best = (
        create_artifact("inaccurate", 1000, 0.35),
        create_artifact("accurate", 1010, 0.95),
        create_artifact("best", 1020, 0.96),
    )
    assert select_best_artifacts([inaccurate, accurate, best]) == [("Smallest", accurate)]
    large, less_accurate = create_artifact("large", 2000, 0.95), create_artifact("less_accurate", 1000, 0.91)
    assert select_best_artifacts([inaccurate, large]) == [("Smallest", large)]
    assert select_best_artifacts([less_accurate, accurate]) == [("Smallest", accurate)]
    assert select_best_artifacts([less_accurate, large]) == [("Smallest", less_accurate)]
