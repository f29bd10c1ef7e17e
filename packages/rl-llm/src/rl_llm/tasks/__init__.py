"""Tasks for language models: prompts, rewards, and the playing of episodes."""

from .config import TaskConfig, make_task, read_prompts
from .episode import Episode, Prompt
from .episodes import play
from .judge import Judge
from .kl import KLController
from .reward_model import RewardModel
from .task import Task

__all__ = [
    "Episode",
    "Judge",
    "KLController",
    "Prompt",
    "RewardModel",
    "Task",
    "TaskConfig",
    "make_task",
    "play",
    "read_prompts",
]
