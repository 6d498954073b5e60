"""Unmasking: the canvas, the policies and the step that applies them."""
