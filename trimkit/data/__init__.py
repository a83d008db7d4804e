"""Sources, splits and preprocessing. `prepare_dataset` writes a data directory, and `Dataset` reads it."""
