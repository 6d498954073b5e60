"""Warnings that would otherwise come again for every prompt."""

import logging


class Notices:
    """Logs each message once."""

    def __init__(self, logger: str):
        self._log = logging.getLogger(logger)
        self._told: set[str] = set()

    def warn(self, message: str, place: str = "") -> None:
        """`place` says where it first applied."""
        if message not in self._told:
            self._told.add(message)
            self._log.warning("%s", f"{place}: {message}" if place else message)
