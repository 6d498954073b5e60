"""The modules that a layer is made of: a `Block` joins a mixer and a feed-forward part."""
