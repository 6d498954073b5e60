"""A head's arrays before they reach a device, and their file."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from safetensors.numpy import save

from pardec.kernels.xla import Kernels
from pardec.models.heads.head import Head

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class StoredHead:
    """A head on the host, as its file holds it."""

    kind: str  # the objective that trained it, and the strategy that decodes with it
    sizes: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]

    def build(self, kernels: Kernels) -> Head:
        return Head.of(self.arrays, self.sizes, kernels)

    def digest(self) -> str:
        return hashlib.sha256(self.to_bytes("", "")).hexdigest()[:12]

    def to_bytes(self, base: str, fingerprint: str, checksum: str | None = None) -> bytes:
        about = {"kind": self.kind, "sizes": self.sizes, "base": base, "fingerprint": fingerprint}
        about |= {"checksum": checksum} if checksum else {}
        # One key, since safetensors writes several in no fixed order.
        metadata = {"pardec": json.dumps({"format_version": FORMAT_VERSION, **about})}
        return save({name: np.ascontiguousarray(values) for name, values in self.arrays.items()}, metadata)


@dataclasses.dataclass(frozen=True)
class FoundHead:
    """A head that comes with the model. It is read with the weights, and no strategy has to use it."""

    kind: str
    read: Callable[[], StoredHead]

    def build(self, kernels: Kernels) -> Head:
        return self.read().build(kernels)

    def digest(self) -> str:
        return self.read().digest()
