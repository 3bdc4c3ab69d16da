"""Measurements on arrays: metrics, calibration, attacks and sampler diagnostics."""
