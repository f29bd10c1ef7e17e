"""Losses over TensorDict batches, for any `nn.Module`."""

from .alphazero import AlphaZeroLoss
from .bandit import BanditLoss
from .base import Loss, LossOutput
from .conservative import CQLLoss, DiscreteCQLLoss
from .crossq import CrossQLoss, XQCLoss
from .curiosity import RNDLoss
from .deterministic import DDPGLoss, TD3Loss
from .dreamer import DreamerLoss, WorldModelLoss
from .imitation import BCLoss, GAILLoss, OnlineDTLoss
from .mixing import MixedQLoss
from .offline import DiscreteIQLLoss, FQELoss, IQLLoss, TD3BCLoss
from .on_policy import A2CLoss, ImpalaLoss, PPOLoss, ReinforceLoss, with_advantage
from .q_learning import C51Loss, DQNLoss, QRDQNLoss
from .soft import DiscreteSACLoss, REDQLoss, SACLoss, TQCLoss
from .steps import Keys

__all__ = [
    "A2CLoss",
    "AlphaZeroLoss",
    "BCLoss",
    "BanditLoss",
    "C51Loss",
    "CQLLoss",
    "CrossQLoss",
    "DDPGLoss",
    "DQNLoss",
    "DiscreteCQLLoss",
    "DiscreteIQLLoss",
    "DiscreteSACLoss",
    "DreamerLoss",
    "FQELoss",
    "GAILLoss",
    "IQLLoss",
    "ImpalaLoss",
    "Keys",
    "Loss",
    "LossOutput",
    "MixedQLoss",
    "OnlineDTLoss",
    "PPOLoss",
    "QRDQNLoss",
    "REDQLoss",
    "RNDLoss",
    "ReinforceLoss",
    "SACLoss",
    "TD3BCLoss",
    "TD3Loss",
    "TQCLoss",
    "WorldModelLoss",
    "XQCLoss",
    "with_advantage",
]
