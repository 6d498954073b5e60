"""A user's own model behind the interface of the decoding loop, in the two forms that `pardec.wrap` takes."""
