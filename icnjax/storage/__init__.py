"""Atomic file writes, versioned directories and the layout of a run directory."""
