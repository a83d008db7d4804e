import os
from pathlib import Path

import pytest
from hypothesis import settings

import trimkit  # noqa: F401  (turns telemetry off before any runtime is imported)

if "PYTEST_XDIST_WORKER" in os.environ:
    # Test processes share the cores, which busy-waiting thread pools would waste.
    os.environ.update(dict.fromkeys(["TRIMKIT_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"))
    os.environ.update(dict.fromkeys(["TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], "1"))

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Start with the slowest directories, so that no process is left alone with a slow file at the end."""
    ranks = {"integration": 0, "stages": 1, "keras": 2, "torch": 2}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    os.environ["TRIMKIT_CACHE"] = str(directory)
    return directory


@pytest.fixture(scope="session")
def assets():
    """The directory of third-party data and models, which are not part of the project."""
    if "TRIMKIT_TEST_ASSETS" not in os.environ:
        pytest.skip("TRIMKIT_TEST_ASSETS is not set")
    return Path(os.environ["TRIMKIT_TEST_ASSETS"]).resolve()


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Noisy images of several sizes, in one directory per color."""
    import numpy as np  # It reads the thread counts above when it is imported.
    from PIL import Image

    colors = {"red": (160, 60, 60), "green": (60, 160, 60), "blue": (60, 60, 160)}
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name, color in colors.items():
        (root / name).mkdir()
        for index in range(20):
            pixels = color + rng.integers(-60, 60, (12 + index % 3, 14, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index:02}.png")
    return root
