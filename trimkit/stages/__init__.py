"""The framework-independent implementation of each task."""
