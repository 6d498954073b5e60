"""The conformance suite: does a strategy keep its guarantee, and does it gain anything?"""
