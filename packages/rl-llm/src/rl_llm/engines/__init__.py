"""Generation and scoring behind one interface, and ways to send an engine new weights."""

from .batching import BatchingEngine
from .engine import Completion, Completions, Engine, Sampling
from .replicas import Replicas
from .transformers import TransformersEngine
from .vllm import VLLMEngine
from .vllm_servers import VLLMServers
from .weight_sync import WeightBroadcast, WeightFiles, save_weights

__all__ = [
    "BatchingEngine",
    "Completion",
    "Completions",
    "Engine",
    "Replicas",
    "Sampling",
    "TransformersEngine",
    "VLLMEngine",
    "VLLMServers",
    "WeightBroadcast",
    "WeightFiles",
    "save_weights",
]
