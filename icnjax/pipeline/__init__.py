"""From a config to a run directory: builders, the manifest, training and prediction."""
