"""Lowers, checks, runs and packages TFLite files for TFLite Micro and the Ethos-U NPU."""
