"""`trimkit run`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trimkit.core.results import Run
from trimkit.pipeline import runner
from trimkit.pipeline.recipe.document import RecipeDocument

PathArgument = str | os.PathLike[str]
RecipeOverrides = Mapping[str, Any] | Iterable[str]
"""Values by key, or `KEY=VALUE` strings as for `--set`."""


def run(
    recipe: PathArgument | Mapping[str, Any],
    out: PathArgument | None = None,
    settings: RecipeOverrides = (),
    *,
    force: bool = False,
    jobs: int = 1,
    ray: str | None = None,
    quiet: bool = False,
) -> Run:
    """Run a recipe, given as a file or as its values, and return the content of results.json.

    A failure raises a `TrimkitError`, whose `run` holds the artifacts that were written anyway.
    """
    if isinstance(recipe, Mapping):
        document = RecipeDocument.from_values(recipe).with_settings(settings)
    else:
        document = RecipeDocument.from_file(Path(recipe)).with_settings(settings)
    return runner.run_recipe(document, Path(out) if out else None, force, jobs, ray, quiet)
