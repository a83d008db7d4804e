"""`trimkit init`: copies a reference recipe as a template."""

from pathlib import Path

import trimkit
from trimkit.core.errors import InputError
from trimkit.pipeline.recipe.document import suggest_closest_name


def list_templates() -> dict[str, Path]:
    """`configs` is inside the package in a wheel, and next to it in a checkout."""
    package = Path(trimkit.__file__).parent
    paths = [path for root in (package.parent, package) for path in sorted(root.glob("configs/*.yaml"))]
    return {path.stem: path for path in paths}


def write_template(name: str) -> Path:
    templates, name = list_templates(), name.removesuffix(".yaml")
    if name not in templates:
        raise InputError(f"there is no template '{name}'; {suggest_closest_name(name, templates)}")
    target, content = Path(templates[name].name), templates[name].read_bytes()
    if not target.exists(follow_symlinks=False):
        target.write_bytes(content)
    elif not target.is_file() or target.read_bytes() != content:
        raise InputError(f"{target} already exists, and was not overwritten")
    return target


def find_default_recipe() -> Path:
    """Return the only recipe in the current directory."""
    yaml_paths = sorted(Path().glob("*.y*ml"))
    paths = [path for path in yaml_paths if path.is_file() and b"stages" in path.read_bytes()]
    if not paths:
        raise InputError("this directory has no recipes; specify one, or create one with `trimkit init`")
    if len(paths) > 1:
        names = ", ".join(map(str, paths))
        raise InputError(f"this directory has {len(paths)} recipes; specify one of {names}")
    return paths[0]
