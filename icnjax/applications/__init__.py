"""Programs built on the public API: albums, architecture search, sweeps and benchmarks."""
