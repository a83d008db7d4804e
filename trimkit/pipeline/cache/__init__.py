"""Stores task results under keys that cover all of their inputs."""
