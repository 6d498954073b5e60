"""One file per decoding method."""
