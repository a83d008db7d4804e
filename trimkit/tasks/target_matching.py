"""Assigns the data's targets to a model's outputs."""

from collections.abc import Collection, Mapping, Sequence

from trimkit.core.errors import InputError
from trimkit.core.signature import OutputSpec, Signature, TargetSpec
from trimkit.tasks.classification import ClassificationTask
from trimkit.tasks.registry import get_task

SUPERVISED_TASKS = ("classification", "multi_label", "regression")


def fits_target(spec: OutputSpec, target: TargetSpec | None) -> bool:
    try:
        get_task(spec).validate(target)
    except InputError:
        return False
    return True


def get_own_target_key(
    signature: Signature, index: int, target_specs: Mapping[str, TargetSpec]
) -> str | None:
    """Return the key of the target that can only be meant for output `index`, whether or not it fits."""
    if len(signature.outputs) == 1 == len(target_specs):
        return next(iter(target_specs))
    names = [spec.name for spec in signature.outputs]
    # A tuple of targets has keys by position.
    keys = [names[index], *({f"output_{index}"} - set(names))]
    return next((key for key in keys if key in target_specs), None)


def select_best_fit(
    candidates: Mapping[int, OutputSpec], target: TargetSpec, softmax_indices: Collection[int] = ()
) -> int | None:
    """Return the index of the output that fits the unnamed `target` best, or None if none fits.

    The signature's first output wins a tie. Raise InputError for a tie among later outputs.
    """
    specs = {index: spec for index, spec in candidates.items() if fits_target(spec, target)}
    has_classes, class_count = target.kind == "classes", len(target.names or ())
    has_softmax = any(index in softmax_indices for index in specs)

    def compute_rank(index: int) -> tuple[bool, ...]:
        spec, is_softmax = specs[index], index in softmax_indices
        is_sigmoid = spec.kind == "probabilities" and not is_softmax
        width = spec.channels_last_shape[-1] if spec.shape else 1
        return (
            not spec.owns_unnamed_target,
            spec.is_discrete,
            has_softmax and is_sigmoid if has_classes else is_softmax,
            has_classes and max(width, 2) != class_count,
            has_classes and width != class_count,
            index > 0,
            not is_softmax,
        )

    best_rank = min(map(compute_rank, specs), default=None)
    indices = [index for index in specs if compute_rank(index) == best_rank]
    if len(indices) > 1:
        names = [specs[index].name for index in indices]
        raise InputError(
            f"the unnamed target fits the outputs {names} equally. Name it after its output, as the array "
            f"`y_{names[0]}` or the column '{names[0]}', or set `task` for that output only."
        )
    return next(iter(indices), None)


def match_targets(signature: Signature, target_specs: Mapping[str, TargetSpec]) -> list[str | None]:
    """Return the key of each output's target, or None if it has none that fits its resolved task.

    `tensor` and `embedding` outputs have no target: a similarity score belongs to a pair of outputs.
    An unnamed target belongs to the output that fits it best, and to any output of class indices.
    """
    supervised = {
        index: spec for index, spec in enumerate(signature.outputs) if spec.task in SUPERVISED_TASKS
    }
    keys = {index: get_own_target_key(signature, index, target_specs) for index in supervised}
    if "" in target_specs:
        unassigned = {index: spec for index, spec in supervised.items() if not keys[index]}
        best_index = select_best_fit(unassigned, target_specs[""])
        keys |= {index: "" for index, spec in unassigned.items() if index == best_index or spec.is_discrete}
    return [
        key if (key := keys.get(index)) is not None and fits_target(spec, target_specs[key]) else None
        for index, spec in enumerate(signature.outputs)
    ]


def require_all_classes(
    signature: Signature, target_specs: Mapping[str, TargetSpec], class_names: Sequence[str] | None = None
) -> None:
    """Raise InputError unless each labeled per-sample classifier has exactly the data's classes."""
    for spec, key in zip(signature.outputs, match_targets(signature, target_specs), strict=True):
        if key is None:
            names = class_names if len(signature.outputs) == 1 else None
        else:
            names = None if target_specs[key].shape else target_specs[key].names
        if names and spec.task == "classification":
            ClassificationTask(spec).require_class_count(len(names))
