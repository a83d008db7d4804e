"""A task is declared or follows from firm evidence, and one that does not fit is refused."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from trimkit.core.errors import InputError
from trimkit.core.signature import OutputSpec, Signature, TargetSpec, TensorSpec
from trimkit.tasks import TaskEvidence, match_targets, resolve_tasks

LOGITS = np.random.default_rng(0).normal(size=(4, 3)) * 2
MAPS = np.random.default_rng(0).normal(size=(4, 3, 5, 6))
CLASSES = TargetSpec(kind="classes", shape=(), names=("cat", "dog", "bird"))
MASKS = CLASSES.model_copy(update={"shape": (5, 6)})
VALUES = TargetSpec(kind="values", shape=(3,))
BINARY = VALUES.model_copy(update={"is_binary": True})


def resolve_outputs(outputs, targets, task=None, kind="logits", **evidence):
    specs = tuple(
        OutputSpec(name=name, shape=array.shape[1:], dtype=array.dtype.name, kind=kind)
        for name, array in outputs.items()
    )
    signature = Signature(inputs=(TensorSpec(name="x", shape=(8,)),), outputs=specs)
    return resolve_tasks(signature, lambda _: list(outputs.values()), task, TaskEvidence(targets, **evidence))


@pytest.mark.parametrize(
    ("output", "target", "options", "expected"),
    [
        (LOGITS, None, {}, ("tensor", "values")),
        (LOGITS, CLASSES, {}, ("classification", "logits")),
        (LOGITS, None, {"class_names": CLASSES.names}, ("classification", "logits")),
        (LOGITS, None, {"is_known_classifier": True}, ("classification", "logits")),
        (softmax(LOGITS, 1), None, {"kind": "probabilities"}, ("classification", "probabilities")),
        (softmax(MAPS, 1), None, {"kind": "probabilities"}, ("classification", "probabilities")),
        (softmax(LOGITS, 1), VALUES, {"kind": "probabilities"}, ("regression", "values")),
        (softmax(LOGITS, 1), VALUES, {"kind": "values"}, ("regression", "values")),
        (softmax(LOGITS, 1), None, {"kind": "values"}, ("tensor", "values")),
        (expit(LOGITS), CLASSES, {"kind": "values"}, ("classification", "logits")),
        (LOGITS.argmax(1), CLASSES, {}, ("classification", "values")),
        (LOGITS.argmax(1), None, {}, ("tensor", "values")),
        (expit(LOGITS), BINARY, {"kind": "probabilities"}, ("multi_label", "probabilities")),
        (LOGITS, BINARY, {}, ("tensor", "values")),
        (LOGITS, BINARY, {"is_untrained": True}, ("multi_label", "logits")),
        (LOGITS, BINARY, {"task": "multi_label"}, ("multi_label", "logits")),
        (LOGITS, VALUES, {}, ("regression", "values")),
        (LOGITS[:, :2], VALUES, {}, ("tensor", "values")),
        (MAPS, CLASSES, {}, ("tensor", "values")),
        (LOGITS[:, :2], CLASSES, {"task": "embedding"}, ("embedding", "values")),
    ],
)
def test_resolved_task_and_kind(output, target, options, expected):
    (spec,) = resolve_outputs({"y": output}, {"": target} if target else {}, **options).outputs
    assert (spec.task, spec.kind) == expected


def test_masks_determine_the_class_axis():
    (spec,) = resolve_outputs({"y": MAPS}, {"": MASKS}).outputs
    assert (spec.task, spec.channels_first) == ("classification", True)


def test_an_unnamed_target_goes_to_the_output_that_fits_and_to_its_argmax():
    outputs = {
        "features": np.tile(LOGITS, 2),
        "logits": LOGITS,
        "label": LOGITS.argmax(1),
        "count": np.arange(4) + 5,
    }
    targets = {"": CLASSES.model_copy(update={"names": ("0", "1", "2")})}
    signature = resolve_outputs(outputs, targets)
    assert [spec.task for spec in signature.outputs] == [
        "tensor",
        "classification",
        "classification",
        "tensor",
    ]
    assert match_targets(signature, targets) == [None, "", "", None]


@pytest.mark.parametrize(
    ("outputs", "targets", "task", "message"),
    [
        ({"y": LOGITS[:, :2]}, {"": CLASSES}, None, r"wrong class count.*`task`"),
        ({"y": MAPS}, {"": CLASSES}, "classification", r"`task: classification` needs one label per"),
        ({"y": LOGITS}, {"": VALUES}, "classification", r"`task: classification` needs class labels"),
        ({"y": LOGITS[:, :2]}, {"": VALUES}, "regression", r"`task: regression`.*\[2\].*\[3\]"),
        ({"y": LOGITS[:, :2]}, {"": BINARY}, "multi_label", r"`task: multi_label`.*\[2\].*\[3\]"),
        ({"y": LOGITS.argmax(1)}, {}, "embedding", r"`task: embedding` needs float vectors"),
        ({"y": LOGITS}, {}, {"z": "tensor"}, r"`task` names the output 'z'.*'y'"),
        ({"y": MAPS, "z": MAPS}, {"": VALUES}, "regression", r"`task`.*fit none of the outputs"),
        ({"y": LOGITS, "z": LOGITS}, {"w": VALUES}, None, r"targets for 'w'.*'y', 'z'"),
    ],
)
def test_task_that_does_not_fit_is_refused(outputs, targets, task, message):
    with pytest.raises(InputError, match=message):
        resolve_outputs(outputs, targets, task)
