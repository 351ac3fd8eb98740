"""Puts a micro-batch's named columns on the wire, and takes them off it."""

import numpy as np

from tunix_common.protos.broker_pb2 import MicroBatch

# The released contract has a field for each of these, and a trainer written for it reads them there.
_OWN_FIELDS = ("logprobs", "advantages", "weights", "environments")


def write_column(batch: MicroBatch, name: str, values: np.ndarray) -> None:
    if name in _OWN_FIELDS:
        setattr(batch, name, values.tobytes())
    else:
        batch.columns[name] = values.tobytes()


def read_column(batch: MicroBatch, name: str, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(
        getattr(batch, name) if name in _OWN_FIELDS else batch.columns[name], dtype
    )
