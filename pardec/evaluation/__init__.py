"""Proves, measures and shows strategies."""
