"""The prune stage, with one module per pruning method."""
