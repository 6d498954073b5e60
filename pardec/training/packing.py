"""Short examples share a row, as documents that do not see each other."""

import numpy as np
from jaxtyping import Int

from pardec.training.objectives.objective import stacked
from pardec.training.objectives.tokens import Exercise, Sheet


def packed(batch: Exercise, multiple: int) -> Exercise:
    """Returns a batch with the same mean loss in fewer rows.

    Args:
        batch: One example in each row.
        multiple: The number of rows is rounded up to a multiple of this, since each number compiles anew.
    """
    is_input = np.asarray(batch.rule.document >= 0)
    is_scored = batch.weights > 0
    room = is_input.shape[1], is_scored.shape[1]
    row_of = first_fit(np.stack([is_input.sum(1), is_scored.sum(1)], 1), room)
    rows = min(len(row_of), (row_of.max() // multiple + 1) * multiple)

    sheets = [Sheet(*room) for _ in range(rows)]
    for document, (row, inputs, scored) in enumerate(zip(row_of, is_input, is_scored, strict=True)):
        tokens, positions, _, stream, block, fork = (each[document][inputs] for each in (*batch[:2], *batch.rule))
        slots = sheets[row].add_inputs(tokens, positions, stream, block, fork, document)
        sources, labels, weights, at_mask = (each[document][scored] for each in batch[3:])
        sheets[row].score(slots[sources], labels, weights * rows / len(row_of), at_mask)
    return stacked([sheet.exercise() for sheet in sheets])


def first_fit(sizes: Int[np.ndarray, "B 2"], room: tuple[int, int]) -> Int[np.ndarray, " B"]:
    """Returns each example's row: from the longest on, the first with room for its inputs and its targets."""
    free = np.tile(room, (len(sizes), 1))
    row_of = np.zeros(len(sizes), int)
    for example in np.argsort(-sizes[:, 0], kind="stable"):
        row_of[example] = (free >= sizes[example]).all(1).argmax()
        free[row_of[example]] -= sizes[example]
    return row_of
