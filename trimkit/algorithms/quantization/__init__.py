"""Post-training quantization: turns a float graph and calibration samples into a `QuantizationPlan`."""
