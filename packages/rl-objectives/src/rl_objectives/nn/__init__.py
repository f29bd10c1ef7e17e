"""Networks and action distributions."""

from .agents import AgentMLP, AgentNetwork, QMixer, VDNMixer
from .composite import Composite, masked
from .continuous import Delta, Normal, TanhNormal, TruncatedNormal
from .discrete import Categorical, GumbelSoftmax, MultiCategorical, OneHot, Ordinal
from .distribution import Distribution
from .encoders import ConvNet, ImpalaResNet, MultiInput
from .memory import GRU, LSTM, Memory, Transformer
from .mlp import MLP, EnsembleLinear, QHead, Residual, SimBa, init_orthogonal
from .noise import GSDE, ConsistentDropout, NoisyLinear, resample_noise
from .normalization import BatchRenorm, RunningMoments
from .target import Target
from .two_hot import TwoHot, TwoHotHead
from .world import RSSM, ConvDecoder, WorldModel

__all__ = [
    "GRU",
    "GSDE",
    "LSTM",
    "MLP",
    "RSSM",
    "AgentMLP",
    "AgentNetwork",
    "BatchRenorm",
    "Categorical",
    "Composite",
    "ConsistentDropout",
    "ConvDecoder",
    "ConvNet",
    "Delta",
    "Distribution",
    "EnsembleLinear",
    "GumbelSoftmax",
    "ImpalaResNet",
    "Memory",
    "MultiCategorical",
    "MultiInput",
    "NoisyLinear",
    "Normal",
    "OneHot",
    "Ordinal",
    "QHead",
    "QMixer",
    "Residual",
    "RunningMoments",
    "SimBa",
    "TanhNormal",
    "Target",
    "Transformer",
    "TruncatedNormal",
    "TwoHot",
    "TwoHotHead",
    "VDNMixer",
    "WorldModel",
    "init_orthogonal",
    "masked",
    "resample_noise",
]
