"""Tasks for language models: prompts, rewards, and the playing of episodes."""

from .config import TaskConfig, make_task, read_prompts
from .episodes import Episode, play
from .kl import KLController
from .reward_model import RewardModel
from .task import Prompt, Task

__all__ = [
    "Episode",
    "KLController",
    "Prompt",
    "RewardModel",
    "Task",
    "TaskConfig",
    "make_task",
    "play",
    "read_prompts",
]
