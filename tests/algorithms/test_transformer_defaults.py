import pytest

from trimkit.algorithms.training.schedules import apply_transformer_defaults
from trimkit.options.training import PruneOptions, TrainOptions


@pytest.mark.parametrize(("width", "expected_rate"), [(768, 3e-5), (384, 6e-5), (32, 1e-4)])
def test_unset_options_suit_a_pretrained_transformer(width, expected_rate):
    options = apply_transformer_defaults(TrainOptions(), width)

    assert (options.optimizer, options.schedule, options.epochs) == ("adamw", "linear", 3)
    assert options.learning_rate == pytest.approx(expected_rate)


def test_set_options_are_kept_and_sgd_keeps_its_own_rate():
    options = apply_transformer_defaults(PruneOptions(optimizer="sgd", batch_size=64, sparsity=0.8), 768)

    assert (options.optimizer, options.batch_size, options.sparsity) == ("sgd", 64, 0.8)
    assert options.learning_rate is None
