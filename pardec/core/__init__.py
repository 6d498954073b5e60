"""The model protocol, rows, the decoding loop, sampling and logit processors."""
