"""One transformer for every model family, its cache, and the loading of checkpoints."""
