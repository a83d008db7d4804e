import re
import runpy
from pathlib import Path

import pytest

from trimkit.adapters import get_frameworks

ROOT = Path(__file__).parents[1]


def test_the_reference_matches_the_schema():
    generated = runpy.run_path(str(ROOT / "docs/make_reference.py"))["render_reference"]()
    assert (ROOT / "docs/reference.md").read_text() == generated, "run docs/make_reference.py"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)$", linked.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md", "docs/getting-started.md"])
def test_documented_converter_install_command_matches_the_adapter(page):
    (packages,) = get_frameworks()["torch"].no_deps_packages.values()
    assert f"pip install --no-deps {packages}" in (ROOT / page).read_text()


def test_documented_ray_clusters_require_a_token():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    code_blocks = [block for page in pages for block in page.read_text().split("```")[1::2]]
    ray_blocks = [block for block in code_blocks if "ray start" in block]
    assert ray_blocks
    assert all("RAY_AUTH_MODE=token" in block.partition("ray start")[0] for block in ray_blocks)
