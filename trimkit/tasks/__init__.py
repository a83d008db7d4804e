"""What a model's output means: how it is decoded, scored and trained."""

from trimkit.tasks.registry import get_task
from trimkit.tasks.resolve import TaskEvidence, resolve_tasks
from trimkit.tasks.target_matching import match_targets, require_all_classes

__all__ = ["TaskEvidence", "get_task", "match_targets", "require_all_classes", "resolve_tasks"]
