import csv
import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from support.report_fixtures import create_run

from trimkit.report.page import write_report

SPECIAL_CLASS_NAMES = ["<script>alert(1)</script>", "$\\notacommand$", "=1+1", "_猫\n"]
BROWSER_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
SORT_SCRIPT = """<script>
const columns = [];
const headings = [...document.querySelectorAll("#table th")];
for (const title of ["Size", "Size", "SQNR dB", "SQNR dB", "Model"]) {
  const heading = headings.find((cell) => cell.textContent === title);
  heading.querySelector("button").click();
  const rows = [...document.querySelectorAll("#table tbody tr")];
  columns.push(rows.map((row) => row.cells[heading.cellIndex].firstChild.textContent));
}
addEventListener("load", () => {
  const loaded = [...document.images].every((image) => image.naturalWidth > 0);
  console.log("checked");
  document.body.textContent = JSON.stringify({ columns, loaded });
});
</script>"""


def render_page(results, directory):
    shutil.rmtree(directory / "out", ignore_errors=True)
    write_report(results, directory, directory / "out")
    return (directory / "out/report.html").read_text()


def get_recommendation_text(page):
    section = re.search(r'<section id="recommendation">.*?</section>', page, re.DOTALL)[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", section)).split())


def list_plots(directory):
    return {path.stem for path in (directory / "out").glob("*.png")}


@pytest.fixture(scope="module")
def full_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    results = create_run(directory, classes=SPECIAL_CLASS_NAMES, branches=[{"note": "@SUM(A1)<i>"}])
    results["name"] = "</title><i>"
    results["require"] = {"max_drop": 9.0, "min_auc": None}
    for artifact in results["artifacts"]:
        artifact["require"] = results["require"]
    results["failures"] = [{"task": "train <i>", "message": "out of memory"}]
    smallest = results["artifacts"][2]
    smallest.update(synthetic="synthetic.npz", notes=["a <i> note"], model="-int8 $\\no$ <i>")
    rng = np.random.default_rng(0)
    features = {depth: rng.random((24, 6)) for depth in ("shallow", "deep")}
    np.savez(
        directory / "synthetic.npz", images=rng.random((24, 8, 8, 1)), labels=np.arange(24) % 4, **features
    )
    path = directory / f"{smallest['path']}.json"
    micro = {"peak_activation_bytes": 4096, "operators": ["FULLY_CONNECTED"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"micro": micro}))
    return directory, results, render_page(results, directory)


def test_first_section_shows_the_recommendation(full_report):
    _, results, page = full_report
    text = get_recommendation_text(page)
    assert "accuracy drop at most 9 pt" in text and "train <i> failed: out of memory" in text
    assert re.search(r"Smallest 0/keras/sparse-int8.tflite.*Fastest 0/torch/sparse-int8.onnx", text)
    drop = results["artifacts"][2]["metrics"]["drop"]
    low, high = map(float, re.search(r"interval of the drop is (\S+) to (\S+):", text).groups())
    assert f"Costs {drop:.2f} points" in text and low < drop < high


def test_every_plot_is_embedded_and_saved_as_png(full_report):
    directory, _, page = full_report
    assert list_plots(directory) == {
        *("tradeoff", "roc", "roc_log", "confusion", "training"),
        *("weights", "sensitivity", "outputs", "synthetic", "tsne"),
    }
    assert page.count('src="data:image/png') == page.count("src=") == 10
    assert not re.search("https?:", page)
    assert all(np.asarray(Image.open(path)).std() > 5 for path in (directory / "out").glob("*.png"))
    assert "4,096 bytes" in page and "FULLY_CONNECTED" in page and "Some CPU" in page


def test_names_are_escaped_in_html_and_csv(full_report):
    directory, results, page = full_report
    assert "<i>" not in page and "<script>alert" not in page and "&lt;script&gt;alert(1)" in page
    with (directory / "out/results.csv").open(newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert [float(row["accuracy"]) for row in rows] == [
        artifact["metrics"]["accuracy"] for artifact in results["artifacts"]
    ]
    assert rows[2]["model"] == "'-int8 $\\no$ <i>" and rows[2]["params.note"] == "'@SUM(A1)<i>"
    assert float(rows[2]["drop_low"]) < float(rows[2]["drop"]) < float(rows[2]["drop_high"])
    assert float(rows[0]["auc.=1+1"]) == pytest.approx(0.9698)


def test_a_browser_sorts_the_table_without_a_console_error(full_report, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    page = tmp_path / "report.html"
    page.write_text(full_report[2].replace("</body>", f"{SORT_SCRIPT}</body>"))
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    flags = [*BROWSER_FLAGS, *["--no-sandbox"] * is_root, f"--user-data-dir={tmp_path / 'profile'}"]
    command = [browser, *flags, "--enable-logging=stderr", "--dump-dom", page.as_uri()]
    process = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert re.findall(r'CONSOLE.*?\] "(.*?)"', process.stderr) == ["checked"]
    result = json.loads(html.unescape(re.search(r"<body>(.*)</body>", process.stdout, re.DOTALL)[1]))
    ascending, descending, *with_missing_values, names = result["columns"]
    assert ascending == descending[::-1] == ["7.00 kB", "8.40 kB", "20.0 kB", "20.0 kB", "24.0 kB", "24.0 kB"]
    assert with_missing_values == 2 * [["33.0", "33.0", "-", "-", "-", "-"]]
    assert names[1:] == ["dense", "dense", "sparse", "sparse", "sparse-int8"] and result["loaded"]


def test_page_size_is_bounded_with_1000_classes(tmp_path):
    page = render_page(
        create_run(tmp_path, classes=[f"class {index}" for index in range(1000)], sample_count=1000), tmp_path
    )
    assert len(page) < 1_500_000
    assert "class 999<" in page and "class 5<" not in page  # The lowest AUCs are shown.


def test_page_size_is_bounded_with_60_branches(tmp_path):
    branches = [{"sparsity": index / 20, "seed": seed} for index in range(20) for seed in range(3)]
    page = render_page(create_run(tmp_path, branches=branches, sample_count=60), tmp_path)
    assert len(page) < 2_500_000
    assert re.search('id="table".*?</table>', page, re.DOTALL)[0].count("<tr class") == 20 * 6
    assert "Over 3 seeds" in get_recommendation_text(page) and "16 of the 360 files" in page


def test_missing_measurements_are_omitted(tmp_path):
    results = create_run(tmp_path)
    for artifact in results["artifacts"]:
        artifact["metrics"].update(accuracy=None, top5=None, auc=None, auc_by_class=None, drop=None)
        np.savez(tmp_path / artifact["scores"], outputs=np.load(tmp_path / artifact["scores"])["outputs"])
    assert "takes test data with labels" in get_recommendation_text(render_page(results, tmp_path))
    assert list_plots(tmp_path) == {"tradeoff", "training", "weights", "sensitivity", "outputs"}

    for artifact in results["artifacts"]:
        artifact.update(
            metrics=dict.fromkeys(artifact["metrics"]), scores=None, latency_ms=None, test_digest=None
        )
        artifact.update(history=[], sensitivity=[], layers=[], weight_histogram=None, baseline=None)
        (tmp_path / f"{artifact['path']}.json").unlink()
    text = get_recommendation_text(render_page(results | {"classes": None, "graph": []}, tmp_path))
    assert "Smallest keras/sparse-int8.tflite" in text and "Fastest" not in text and not list_plots(tmp_path)
    assert "made no file" in get_recommendation_text(render_page(results | {"artifacts": []}, tmp_path))


def test_each_test_set_has_its_own_recommendation(tmp_path):
    results = create_run(tmp_path, branches=[{"data.split.seed": 1}, {"data.split.seed": 2}])
    for artifact in results["artifacts"][6:]:
        artifact.update(test_digest="other", missed=["too large"])
    text = get_recommendation_text(render_page(results, tmp_path))
    assert "Smallest on test set 1" in text and "No file meets the requirements on test set 2" in text
