"""`rl estimate`: what a run's policy would earn, from a dataset alone."""

import os
import tempfile
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from rl_buffers import WithoutReplacement
from rl_objectives.functional import importance_sampling

from ..algorithms.offline.fqe import FQE
from ..core.trainer import Trainer
from ..data.datasets import open_dataset


def estimate(
    run: str | os.PathLike, dataset: str | os.PathLike, *, quiet: bool = True, **settings: Any
) -> dict[str, float | None]:
    """The discounted return of the run's policy by `fitted_q` and `importance_sampling`, and the `data`'s.

    `settings` are those of the algorithm fqe; `gamma` defaults to the run's. No env is built. Importance
    sampling is None unless the dataset has `log_prob` and the policy gives its actions a probability. It
    rests on about `effective_episodes` episodes.

    With `quiet=False` it shows the progress of the fit.
    """
    trained = Trainer.load(run, device="cpu").config
    inherited = ["gamma", "observation_keys", "encode_as"] + ["env_options", "preprocess"] * (
        "env" in settings
    )
    settings = {name: getattr(trained, name) for name in inherited if hasattr(trained, name)} | settings
    settings.setdefault("lr_decay_steps", settings.get("steps", FQE.Config.steps))
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer.create("fqe", out=folder, policy=run, dataset=dataset, **settings).run(quiet=quiet)
    judge: Any = trainer.algorithm
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(judge.config.seed)
        return {"fitted_q": float(judge.start_values().mean()), **_by_importance(judge)}


@torch.no_grad()
def _by_importance(judge: Any) -> dict[str, float | None]:
    policy, config = judge.behaviour, judge.config
    dataset = open_dataset(judge, sampler=WithoutReplacement(), batch_size=1024)
    lengths, ids = dataset.episode_lengths().tolist(), torch.cat(dataset.episode_ids())

    def by_episode(values: torch.Tensor) -> torch.Tensor:
        return pad_sequence(list(values.double().split(lengths)), batch_first=True)

    reward = by_episode(dataset.column(("next", "reward")))
    if config.reward_clip is not None:
        reward = reward.clamp(-config.reward_clip, config.reward_clip)
    own = float(importance_sampling(reward, torch.zeros_like(reward), config.gamma).mean())
    found: dict[str, float | None] = {"importance_sampling": None, "effective_episodes": None, "data": own}
    if not policy.scored or "log_prob" not in dataset.get(ids[:1]):
        return found
    scored = [(steps.get("index"), policy.log_prob(steps.to(config.device)).cpu()) for steps in dataset]
    index, log_prob = map(torch.cat, zip(*scored, strict=True))
    index, order = index.sort()
    log_ratio = by_episode(log_prob[order[torch.searchsorted(index, ids)]] - dataset.column("log_prob"))
    found["importance_sampling"] = float(importance_sampling(reward, log_ratio, config.gamma).mean())
    # Kish's effective sample size at each time, averaged over the times by how much is earned there.
    weights = log_ratio.cumsum(1).softmax(0)
    effective = weights.square().sum(0).reciprocal().nan_to_num(0.0)
    stake = reward.abs().sum(0) * config.gamma ** torch.arange(reward.shape[1]) + 1e-30
    return found | {"effective_episodes": float((effective * stake).sum() / stake.sum())}
