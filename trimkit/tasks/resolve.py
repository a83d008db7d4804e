"""Determines each output's task, from the `task` option or from firm evidence."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trimkit.algorithms.metrics.fidelity import LARGE_CLASS_COUNT
from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.core.results import TaskName, TaskOption
from trimkit.core.signature import InputArrays, OutputKind, OutputSpec, Signature, TargetSpec, squeeze_shape
from trimkit.tasks import target_matching
from trimkit.tasks.classification import ClassificationTask
from trimkit.tasks.registry import TASK_TYPES, get_task
from trimkit.tasks.target_matching import fits_target

EXAMPLE_COUNT = 4
SOFTMAX_SUM_TOLERANCE = 2e-3
INT8_SOFTMAX_SCALE = 1 / 256


@dataclass(frozen=True)
class TaskEvidence:
    """What is known besides the model."""

    target_specs: Mapping[str, TargetSpec] = field(default_factory=dict)
    class_names: Sequence[str] | None = None
    example_inputs: InputArrays | None = None
    """Random inputs are used without them."""
    is_untrained: bool = False
    """Whether training gives the outputs their meaning, so that they follow the targets."""
    is_known_classifier: bool = False
    """Whether the model is from a hub of classifiers or is a built-in architecture."""


def resolve_tasks(
    signature: Signature,
    predict_outputs: Callable[[InputArrays], Sequence[np.ndarray]],
    task: TaskOption = None,
    evidence: TaskEvidence | None = None,
) -> Signature:
    """Return `signature` with the `task` and `kind` of each output, or raise InputError if they do not fit.

    `task` takes precedence over a task in `signature` (from a manifest or an adapter), and that over
    inference. Only class tasks have the kind `logits`.
    """
    evidence = evidence or TaskEvidence()
    declared_tasks = _expand_task_option(signature, task)
    inputs = evidence.example_inputs or signature.create_example_inputs(EXAMPLE_COUNT)
    # Outputs with dynamic axes may be large, but the sigmoids of one sample may sum to 1 by chance.
    is_batchable = not signature.requires_single_samples and (
        any(spec.kind == "probabilities" for spec in signature.outputs)
        or not any(spec.dynamic_axes for spec in signature.outputs)
    )
    examples = predict_outputs([array[: EXAMPLE_COUNT if is_batchable else 1] for array in inputs])
    resolvers = [
        _OutputResolver(signature, spec, np.asarray(example), declared, evidence)
        for spec, example, declared in zip(signature.outputs, examples, declared_tasks, strict=True)
    ]
    keys, owner_index = _assign_target_keys(signature, resolvers, evidence)
    outputs = [resolver.resolve(key) for resolver, key in zip(resolvers, keys, strict=True)]
    if owner_index is not None:
        outputs = _record_target_owner(outputs, owner_index, evidence.target_specs[""])
    signature = signature.model_copy(update={"outputs": tuple(outputs)})
    if not all(declared == "tensor" for declared in declared_tasks):
        _report_unused_targets(signature, evidence, any(declared_tasks))
    return signature


def _expand_task_option(signature: Signature, task: TaskOption) -> list[TaskName | None]:
    names = [spec.name for spec in signature.outputs]
    tasks = task if isinstance(task, Mapping) else dict.fromkeys(names, task) if task else {}
    for name, value in tasks.items():
        if name not in names:
            raise InputError(f"`task` names the output '{name}', but the model's outputs are {names}")
        if value not in TASK_TYPES:
            raise InputError(f"`task` must be one of {', '.join(TASK_TYPES)}, not {value!r}")
    return [tasks.get(name) for name in names]


def _assign_target_keys(
    signature: Signature, resolvers: list[_OutputResolver], evidence: TaskEvidence
) -> tuple[list[str | None], int | None]:
    """Return each output's target key, and the index of the output that was chosen for the key ""."""
    specs, names = evidence.target_specs, [spec.name for spec in signature.outputs]
    keys = [target_matching.get_own_target_key(signature, index, specs) for index in range(len(names))]
    if unknown_keys := [key for key in specs if key and key not in keys]:
        raise InputError(f"the data has targets for '{unknown_keys[0]}', but the model's outputs are {names}")
    if "" not in specs or len(names) == 1:
        return keys, None
    candidates = {
        index: spec
        for index, resolver in enumerate(resolvers)
        if keys[index] is None and (spec := resolver.fit_target(""))
    }
    best_index = _find_output_by_column(names, specs[""])
    if best_index is None:
        declared = {index: spec for index, spec in candidates.items() if resolvers[index].declared_task}
        softmax_indices = [index for index in candidates if resolvers[index].find_softmax()]
        best_index = target_matching.select_best_fit(declared or candidates, specs[""], softmax_indices)
    elif best_index not in candidates:
        keys[best_index] = ""
        return keys, best_index
    if best_index is not None:
        scores = candidates[best_index].to_channels_last(resolvers[best_index].example)
        for index, spec in candidates.items():
            is_argmax = spec.is_discrete and np.array_equal(
                resolvers[index].example.ravel(), scores.argmax(-1).ravel()
            )
            keys[index] = "" if index == best_index or is_argmax else keys[index]
    return keys, best_index


def _find_output_by_column(names: list[str], target: TargetSpec) -> int | None:
    """Return the index of the output with the name of `target`'s column, if there is one."""
    columns = [column for column in target.column_names if column in names]
    if columns and len(target.column_names) > 1:
        raise InputError(
            f"the label columns {columns} have the names of outputs, but were read as one target. "
            f"Give `task` by output name, for each of {names}."
        )
    return names.index(columns[0]) if columns else None


def _record_target_owner(outputs: list[OutputSpec], owner_index: int, target: TargetSpec) -> list[OutputSpec]:
    """Mark the output that has the unnamed `target`, if `match_targets` could choose another."""
    has_alternative = any(
        index != owner_index
        and spec.task in target_matching.SUPERVISED_TASKS
        and not spec.is_discrete
        and fits_target(spec, target)
        for index, spec in enumerate(outputs)
    )
    return [
        spec.model_copy(update={"owns_unnamed_target": has_alternative and index == owner_index})
        for index, spec in enumerate(outputs)
    ]


def _report_unused_targets(signature: Signature, evidence: TaskEvidence, is_declared: bool) -> None:
    has_embedding = any(spec.task == "embedding" for spec in signature.outputs)
    used_keys = target_matching.match_targets(signature, evidence.target_specs)
    for key, target in evidence.target_specs.items():
        if key in used_keys or (has_embedding and target.is_similarity_score):
            continue
        labels = f"{len(target.names or ())} classes" if target.kind == "classes" else "values"
        outputs = ", ".join(f"'{spec.name}' ({spec.task}, {list(spec.shape)})" for spec in signature.outputs)
        subject = f"labels{f" of '{key}'" * bool(key)} ({labels}, shape {list(target.shape)})"
        if is_declared and not (key or has_embedding):
            raise InputError(f"with this `task`, the {subject} fit none of the outputs: {outputs}")
        progress.add_note(f"The {subject} are not used. Set `task` to score them against {outputs}.")


@dataclass(frozen=True)
class _OutputResolver:
    signature: Signature
    spec: OutputSpec
    example: np.ndarray
    declared_task: TaskName | None
    evidence: TaskEvidence

    @property
    def _known_task(self) -> TaskName | None:
        is_known = self.spec.is_task_declared or self.spec.task != "tensor"
        return self.declared_task or (self.spec.task if is_known else None)

    @property
    def _is_vector(self) -> bool:
        return (
            len(squeeze_shape(self.spec.shape)) <= 1 and not self.spec.dynamic_axes and self.spec.is_batched
        )

    def resolve(self, key: str | None) -> OutputSpec:
        target = None if key is None else self.evidence.target_specs[key]
        if key is not None and (fitted := self.fit_target(key)):
            return fitted
        is_named = target and self.spec.name in (key, *target.column_names)
        if target and is_named and self.declared_task == "embedding" and not target.is_similarity_score:
            actual = "class labels" if target.kind == "classes" else f"values of shape {list(target.shape)}"
            raise InputError(
                f"`task: embedding` needs a similarity score per pair for output '{self.spec.name}', "
                f"but the data has {actual}. Set another `task`, or remove these targets."
            )
        # One class per sample, as the subdirectories of an image directory give, says nothing about a map.
        must_fit = bool(target and target.kind == "classes" and (self._is_vector or key or target.shape))
        if task := self._known_task:
            spec = self._list_layouts(task)[0]
            get_task(spec).validate(target if self.declared_task or must_fit else None)
            return spec
        if must_fit:
            get_task(self._list_layouts("classification")[0]).validate(target)
        return self._infer_without_target()

    def fit_target(self, key: str) -> OutputSpec | None:
        """Return the output with the supervised task that the target `key` fits, if there is one."""
        target = self.evidence.target_specs[key]
        is_sigmoid = self.spec.kind == "probabilities" and not self.find_softmax()
        tasks: list[TaskName]
        if task := self._known_task:
            tasks = [task] if task in target_matching.SUPERVISED_TASKS else []
        elif target.kind == "classes":
            tasks = ["classification", "multi_label"] if is_sigmoid else ["classification"]
        elif target.is_binary:
            tasks = ["multi_label"] if is_sigmoid or self.evidence.is_untrained else []
        else:
            tasks = ["regression"]
        specs = (spec for task in tasks for spec in self._list_layouts(task))
        return next((spec for spec in specs if self.spec.is_batched and fits_target(spec, target)), None)

    def _infer_without_target(self) -> OutputSpec:
        if softmax := self.find_softmax():
            return softmax
        names, evidence = self.evidence.class_names, self.evidence
        if self._is_vector and len(self.signature.outputs) == 1:
            spec = self._list_layouts("classification")[0]
            if names and spec.kind == "probabilities" and math.prod(spec.shape) == len(names):
                return self._list_layouts("multi_label")[0]
            if names and not evidence.target_specs:
                ClassificationTask(spec).require_class_count(len(names))
                return spec
            if evidence.is_known_classifier:
                return spec
        return self._list_layouts("tensor")[0]

    def _list_layouts(self, task: TaskName) -> list[OutputSpec]:
        """Return the output with `task`, for each position of its class axis, the likeliest first."""
        spec = self.spec.model_copy(update={"task": task, "kind": self._get_kind(task)})
        if len(spec.shape) < 2 or spec.is_discrete or task == "tensor":
            return [spec]
        layouts = [spec, spec.model_copy(update={"channels_first": not spec.channels_first})]
        if task == "regression":
            # Targets have the layout of the inputs, and sequences may be in the file's own.
            first_input = self.signature.inputs[0]
            is_untransposed = (
                len(first_input.shape) == len(spec.shape) == 2 and not first_input.channels_first
            )
            return layouts[::-1] if is_untransposed and spec.channels_first else layouts
        return sorted(
            layouts,
            key=lambda layout: (
                not self._is_softmax(layout),
                self._is_vector and layout.channels_last_shape[-1] == 1,
            ),
        )

    def _get_kind(self, task: TaskName) -> OutputKind:
        spec = self.spec
        if spec.is_discrete or task in ("regression", "embedding"):
            return "values"
        if task == "tensor":
            # The quantizer also protects the decisions of a few sigmoids, but not of an autoencoder's pixels.
            size = math.prod(spec.shape)
            is_reconstruction = size > 1 and size == math.prod(self.signature.inputs[0].shape)
            has_decisions = self._is_vector and size <= LARGE_CLASS_COUNT and not is_reconstruction
            is_kept = spec.kind == "probabilities" and has_decisions and not self.declared_task
            return "probabilities" if is_kept else "values"
        return "probabilities" if spec.kind == "probabilities" else "logits"

    def find_softmax(self) -> OutputSpec | None:
        return next(filter(self._is_softmax, self._list_layouts("classification")), None)

    def _is_softmax(self, layout: OutputSpec) -> bool:
        """The graph determines the kind. The values only distinguish a softmax from sigmoids."""
        if (
            layout.kind != "probabilities"
            or self.example.ndim < 2
            or not (layout.is_batched and self.example.size)
        ):
            return False
        values, tolerance = layout.to_channels_last(self.example).astype(np.float64), SOFTMAX_SUM_TOLERANCE
        totals = values.sum(axis=-1)
        if not (values % INT8_SOFTMAX_SCALE).any():
            tolerance += values.shape[-1] * INT8_SOFTMAX_SCALE / 2
        is_normalized = (abs(totals - 1) <= tolerance).all() and (totals < 1.5).all()
        return bool(values.shape[-1] > 1 and values.min() >= 0 and is_normalized)
