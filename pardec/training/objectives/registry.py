"""Objectives by name."""

from pardec.core import contrib
from pardec.errors import UsageError, unknown
from pardec.training.objectives.block_diffusion import BlockDiffusionObjective
from pardec.training.objectives.blockwise import BlockwiseObjective
from pardec.training.objectives.causal_masks import CausalMasksObjective
from pardec.training.objectives.consistency import ConsistencyObjective
from pardec.training.objectives.dflash import DFlashObjective
from pardec.training.objectives.diffusion import DiffusionObjective
from pardec.training.objectives.distillation import DistillationObjective
from pardec.training.objectives.eagle import EagleObjective
from pardec.training.objectives.early_exit import EarlyExitObjective
from pardec.training.objectives.hydra import HydraObjective
from pardec.training.objectives.learn2pd import Learn2pdObjective
from pardec.training.objectives.medusa import MedusaObjective
from pardec.training.objectives.mtp import MtpObjective
from pardec.training.objectives.next_token import NextTokenObjective
from pardec.training.objectives.objective import Objective
from pardec.training.objectives.set_block import SetBlockObjective

OBJECTIVES: dict[str, type[Objective]] = {
    cls.name: cls
    for cls in (
        BlockwiseObjective,
        MedusaObjective,
        HydraObjective,
        EagleObjective,
        ConsistencyObjective,
        NextTokenObjective,
        DiffusionObjective,
        BlockDiffusionObjective,
        SetBlockObjective,
        Learn2pdObjective,
        EarlyExitObjective,
        DFlashObjective,
        MtpObjective,
        CausalMasksObjective,
        DistillationObjective,
    )
}
# A plugin that is older than a built-in objective may have its name, and keeps it.
RESERVED = frozenset(OBJECTIVES) - {"dflash", "mtp", "causal_masks", "distillation"}


def register_objective(cls: type[Objective]) -> type[Objective]:
    """Makes an objective known by its name, for a config's `objective`. `--plugin` does so for those of a file.

    Args:
        cls: A subclass of `Objective` with all its methods. It replaces any user's class of that name.

    Returns:
        The same class, so that this works as a decorator.

    Example:
        >>> pardec.training.register_objective(SkipObjective)
        >>> pardec.training.train({"objective": "skip", "data": "sums"}, "runs/skip")
    """
    if cls.name in RESERVED:
        raise UsageError(f"{cls.name} is a built-in objective. Rename {cls.__name__}, or set another `name`.")
    if missing := sorted(cls.__abstractmethods__):
        raise UsageError(f"{cls.__name__} lacks the method {missing[0]}. Define it.")
    OBJECTIVES[cls.name] = cls
    return cls


def find_objective(name: str) -> type[Objective] | None:
    """Returns the objective of that name, if any. A user's own comes before a paper of `pardec.contrib`."""
    return OBJECTIVES.get(name) or contrib.contrib_class(name, contrib.OBJECTIVES)


def objective_named(name: str) -> type[Objective]:
    if (cls := find_objective(name)) is None:
        names = (*OBJECTIVES, *contrib.contrib_names(contrib.OBJECTIVES))
        raise UsageError(f"{unknown('objective', str(name), names)} Your own needs --plugin FILE.")
    return cls
