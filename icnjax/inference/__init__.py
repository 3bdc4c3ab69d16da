"""Trained classifiers and segmenters, test-time augmentation and sample generation."""
