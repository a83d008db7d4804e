"""Unique names for nodes, outputs and axes."""


def reserve_unique_name(name: str, used_names: set[str], separator: str = "#", first_number: int = 2) -> str:
    """Add `name` to `used_names` and return it, with a numeric suffix if it was already there."""
    unique_name, number = name, first_number - 1
    while unique_name in used_names:
        number += 1
        unique_name = f"{name}{separator}{number}"
    used_names.add(unique_name)
    return unique_name
