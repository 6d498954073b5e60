"""Draft and verify: drafters, draft trees and verifiers."""
