"""Independent implementations in float64 NumPy."""

import numpy as np


def attention_in_float64(queries, keys, values, new, past, scale, window):
    queries, keys, values = (np.asarray(x, np.float64) for x in (queries, keys, values))
    out, share = np.zeros(queries.shape), queries.shape[2] // keys.shape[2]
    for row, group in np.ndindex(len(keys), keys.shape[2]):
        length, heads = past.length[row], slice(group * share, (group + 1) * share)
        all_keys = np.concatenate([past.keys[row, group, :length].astype(np.float64), keys[row, :, group]])
        all_values = np.concatenate([past.values[row, group, :length].astype(np.float64), values[row, :, group]])
        positions = np.concatenate([past.positions[row, :length], new.positions[row]])
        for token in np.flatnonzero(np.diagonal(new.mask[row])):
            seen = np.concatenate([np.ones(length, bool), new.mask[row, token]])
            seen &= abs(positions - new.positions[row, token]) < (window or np.inf)
            weights = np.exp(queries[row, token, heads] @ all_keys[seen].T * scale)
            out[row, token, heads] = weights @ all_values[seen] / weights.sum(1, keepdims=True)
    return out


def among_other_layers(past):
    """One layer's cache as the kernels take it: the second of a stack, whose other layers hold NaN."""

    def stack(x):
        return np.stack([np.full_like(x, np.nan), x, np.full_like(x, np.nan)])

    return past._replace(keys=stack(past.keys), values=stack(past.values), layer=np.int32(1))
