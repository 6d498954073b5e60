"""Draft heads: small networks that draft tokens from the features of a base model."""
