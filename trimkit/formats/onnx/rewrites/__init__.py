"""Exact rewrites that remove work from a quantized file."""
