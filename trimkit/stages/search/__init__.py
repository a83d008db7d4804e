"""The quantize stage with `prune: true`: searches for the fastest file within `max_drop`."""
