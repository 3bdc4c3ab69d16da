"""The public functions of `icnjax`, one per module."""
