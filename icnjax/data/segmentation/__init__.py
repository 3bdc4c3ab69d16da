"""Segmentation datasets: image and mask pairs, label maps and tiling."""
