"""Losses over TensorDict batches, for any `nn.Module`."""

from .base import ActorCriticLoss, Loss, LossOutput
from .crossq import CrossQLoss
from .curiosity import RNDLoss
from .deterministic import DDPGLoss, TD3Loss
from .mixing import MixedQLoss
from .on_policy import A2CLoss, ImpalaLoss, PPOLoss, ReinforceLoss, with_advantage
from .q_learning import C51Loss, DQNLoss, QRDQNLoss
from .soft import DiscreteSACLoss, REDQLoss, SACLoss, TQCLoss
from .steps import Keys

__all__ = [
    "A2CLoss",
    "ActorCriticLoss",
    "C51Loss",
    "CrossQLoss",
    "DDPGLoss",
    "DQNLoss",
    "DiscreteSACLoss",
    "ImpalaLoss",
    "Keys",
    "Loss",
    "LossOutput",
    "MixedQLoss",
    "PPOLoss",
    "QRDQNLoss",
    "REDQLoss",
    "RNDLoss",
    "ReinforceLoss",
    "SACLoss",
    "TD3Loss",
    "TQCLoss",
    "with_advantage",
]
