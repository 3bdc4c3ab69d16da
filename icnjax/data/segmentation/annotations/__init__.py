"""Readers of annotation formats that have no mask file for each image."""
