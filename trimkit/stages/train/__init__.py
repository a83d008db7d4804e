"""The train stage, and the training loop that pruning and QAT share."""
