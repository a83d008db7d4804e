"""The options, scheduling and trial selection of the search for `max_drop`."""

import math
import time

import pytest

from trimkit.core.deadline import check_deadline, enforce_deadline
from trimkit.core.errors import InputError
from trimkit.pipeline.planning.file_tasks import plan_tasks
from trimkit.pipeline.recipe.document import RecipeDocument
from trimkit.pipeline.recipe.schema import parse_recipe
from trimkit.stages.search.fractions import propose_fraction
from trimkit.stages.train import timed_schedule

SEARCH_STAGE = {"stage": "quantize", "max_drop": 1, "prune": True}
RECIPE = {"frameworks": "torch", "data": {"source": "builtin", "name": "digits"}}


def list_search_tasks(*stages):
    values = RECIPE | {"model": {"architecture": "mlp"}, "stages": list(stages)}
    graph = plan_tasks([parse_recipe(RecipeDocument.from_values(values))], lambda: False)
    return [task for task in graph.tasks if task.function == "search.stage:run"]


def test_max_drop_without_prune_plans_no_search():
    assert not list_search_tasks({"stage": "train"}, {"stage": "quantize", "max_drop": 1})


def test_minutes_exclude_the_time_of_other_stages():
    (alone,) = list_search_tasks(SEARCH_STAGE)
    (after_training,) = list_search_tasks({"stage": "train"}, SEARCH_STAGE | {"minutes": 2})

    assert (alone.timeout_seconds, alone.has_run_timeout) == (600, True)
    assert (after_training.timeout_seconds, after_training.has_run_timeout) == (120, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": None}, "needs `max_drop`"),
        ({"mode": "qat"}, "post-training"),
        ({"weight_bits": 4}, "8 bits"),
    ],
)
def test_prune_rejects_conflicting_keys(options, message):
    with pytest.raises(InputError, match=message):
        list_search_tasks(SEARCH_STAGE | options)


@pytest.mark.parametrize("exponent", [1, 2, 4])
@pytest.mark.parametrize("limit", [0.04, 0.2, 0.45, 0.8])
def test_trials_approach_the_smallest_passing_fraction(limit, exponent):
    usages = {1.0: 0.1}
    while len(usages) < 8 and (fraction := propose_fraction(usages, 0.8)):
        assert fraction not in usages
        usages[fraction] = 0.1 + 0.9 * (math.log(fraction) / math.log(limit)) ** exponent

    best = min(fraction for fraction, usage in usages.items() if usage <= 1)
    assert best < 1.2 * limit or usages[best] > 0.8


def test_trials_end_if_every_fraction_fails():
    usages = {1.0: 0.1}
    while fraction := propose_fraction(usages, 0.8):
        usages[fraction] = math.inf if len(usages) == 1 else 3
        assert len(usages) < 8


@pytest.mark.parametrize(("deadline", "expected_seconds"), [(20, 20), (500, 103)])
def test_timed_schedule_ends_at_the_deadline_or_after_all_steps(deadline, expected_seconds, monkeypatch):
    seconds, positions = 0, []
    monkeypatch.setattr(timed_schedule, "time", type("Clock", (), {"monotonic": lambda: seconds}))
    schedule = timed_schedule.TimedSchedule(1000, deadline)
    while not schedule.is_finished:
        positions.extend(schedule.advance_steps(10))
        seconds += 4 if len(positions) == 10 else 1

    assert seconds == pytest.approx(expected_seconds, abs=1)
    assert positions == sorted(set(positions)) and positions[0] == 0 and 980 < positions[-1] < 1000


def test_deadline_stops_only_the_block_that_it_belongs_to():
    completed = []
    with enforce_deadline(time.monotonic() + 600):
        with enforce_deadline(time.monotonic()):
            check_deadline()
            completed.append("inner")
        check_deadline()
        completed.append("outer")

    assert completed == ["outer"]
