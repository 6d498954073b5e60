"""One trainer for draft heads and tuned models, with its data and its workdir."""

from pardec.training.config import default_config, read_config
from pardec.training.objectives.blocks import BlockObjective
from pardec.training.objectives.heads import HeadObjective
from pardec.training.objectives.lesson import Lesson
from pardec.training.objectives.objective import Networks, Objective, Setup
from pardec.training.objectives.registry import register_objective
from pardec.training.online import OnlineDistillation
from pardec.training.trainer import train

__all__ = [
    "BlockObjective",
    "HeadObjective",
    "Lesson",
    "Networks",
    "Objective",
    "OnlineDistillation",
    "Setup",
    "default_config",
    "read_config",
    "register_objective",
    "train",
]
