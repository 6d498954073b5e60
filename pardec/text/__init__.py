"""Strings stop here: tokenizers, prompt files, batches and streamed text."""
