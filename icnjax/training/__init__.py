"""The config-independent training loop, with its data loader, checkpoints and monitoring."""
