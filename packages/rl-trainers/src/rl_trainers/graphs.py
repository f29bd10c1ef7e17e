"""An algorithm's update as CUDA graphs, which cost one launch however many kernels they hold."""

import gc
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torch import Tensor

from .algorithm import Algorithm, Metrics
from .errors import RunError

_WARM_UP = 2
"""Plain updates before a capture. They allocate what lasts, such as the optimizer's moments."""


def require_capturable(name: str, algorithm: Algorithm) -> None:
    config = algorithm.config
    if algorithm.phase() is None:
        raise RunError(f"The update of {name} cannot be captured in a CUDA graph. Leave out --compile.")
    if not config.device.startswith("cuda"):
        raise RunError("--compile captures CUDA graphs, so it needs --device cuda.")
    if not all(optimizer._takes_gradients for optimizer in algorithm.optimizers.values()):
        raise RunError("--compile needs one learner, the default optimizer and no accumulate.")
    if scheduled := sorted(config.schedules.keys() - {"lr"}):
        raise RunError(f"A CUDA graph cannot follow a schedule for {scheduled[0]}. Leave out --compile.")


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    batch: TensorDict
    """What a replay reads."""
    added: TensorDict
    """What the update adds to its batch, such as priorities."""
    names: list[list[str]]
    values: Tensor
    """The metrics of all gradient steps."""


class Graphs:
    """Stands in for `algorithm.update`. Loading a snapshot replaces tensors, and so needs new `Graphs`."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm, self._stream = algorithm, torch.cuda.Stream(algorithm.config.device)
        self._graphs: dict[Hashable, _Graph] = {}
        self._plain_runs: dict[Hashable, int] = {}

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        for optimizer in self._algorithm.optimizers.values():
            optimizer._hold_lr()
        key = self._algorithm.phase(), batch.shape
        if self._plain_runs.setdefault(key, 0) < _WARM_UP:
            self._plain_runs[key] += 1
            names, values = self._warm_up(batch)
        else:
            if key not in self._graphs:
                self._graphs[key] = self._capture(batch.clone())
            graph = self._graphs[key]
            graph.batch.update_(batch)
            graph.graph.replay()
            batch.update(graph.added.clone())
            names, values = graph.names, graph.values.clone()
        numbers = iter(values.unbind())
        for step in names:
            yield {name: next(numbers) for name in step}

    def _run(self, batch: TensorDict) -> tuple[list[list[str]], Tensor]:
        # Stacked at once, since a later step may change a tensor that is reported.
        steps = [(list(each), torch.stack(list(each.values()))) for each in self._algorithm.update(batch)]
        return [names for names, _ in steps], torch.cat([values for _, values in steps]).detach()

    def _warm_up(self, batch: TensorDict) -> tuple[list[list[str]], Tensor]:
        """On the stream of the capture, so that libraries set up their workspaces for it."""
        main = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            result = self._run(batch)
        main.wait_stream(self._stream)
        return result

    def _capture(self, batch: TensorDict) -> _Graph:
        # An earlier run's graph must not be collected in the middle of this capture.
        gc.collect()
        graph, used = torch.cuda.CUDAGraph(), batch.copy()
        try:
            with torch.cuda.graph(graph, stream=self._stream):
                names, values = self._run(used)
        except RuntimeError as error:
            cause = str(error.__context__ or error).splitlines()[0]
            raise RunError(f"The update cannot be captured: {cause}. Leave out --compile.") from error
        return _Graph(graph, batch, used.exclude(*batch.keys()), names, values)
