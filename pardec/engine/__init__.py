"""The one decoding loop, and the parts that strategies are made from. Everything here is arrays."""
