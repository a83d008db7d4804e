"""Runs a model on a split and scores its outputs, for the evaluate, prune and quantize stages."""
