"""Drafting with a model: another one, or the target itself."""
