"""Maps a task name to its implementation."""

from collections.abc import Callable

from trimkit.core.results import TaskName
from trimkit.core.signature import OutputSpec
from trimkit.tasks.classification import ClassificationTask
from trimkit.tasks.embedding import EmbeddingTask
from trimkit.tasks.multi_label import MultiLabelTask
from trimkit.tasks.protocol import PredictionTask
from trimkit.tasks.regression import RegressionTask
from trimkit.tasks.tensor import TensorTask

TASK_TYPES: dict[TaskName, Callable[[OutputSpec], PredictionTask]] = {
    "classification": ClassificationTask,
    "multi_label": MultiLabelTask,
    "regression": RegressionTask,
    "embedding": EmbeddingTask,
    "tensor": TensorTask,
}


def get_task(spec: OutputSpec) -> PredictionTask:
    return TASK_TYPES[spec.task](spec)
