"""Image files: discovery, decoding, indexing and deduplication."""
