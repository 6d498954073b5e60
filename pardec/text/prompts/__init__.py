"""Prompt files: text, JSON Lines, JSON, CSV and Parquet, as people really save them."""
