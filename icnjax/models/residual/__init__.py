"""Residual networks: their common structure (`base`), components (`blocks`) and `variants`."""
