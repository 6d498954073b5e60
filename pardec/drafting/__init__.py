"""Draft and verify: drafters, draft trees and verifiers."""

from pardec.drafting import rejection, verifiers  # noqa: F401  # importing them registers the built-in verifiers
