"""Reads prompts: from files as people really save them, from data sets, and from the built-in tasks."""
