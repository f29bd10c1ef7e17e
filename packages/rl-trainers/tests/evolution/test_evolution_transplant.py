"""What survives when a network is rebuilt from a changed config."""

import dataclasses
from contextlib import closing

import pytest
import torch
from torch.testing import assert_close

from rl_trainers import RunError, Trainer, train
from rl_trainers.config import registry, settings
from rl_trainers.evolution.transplant import add_noise, transplant

OWN_NETWORKS = """
import torch
from torch import nn

from rl_trainers.evolution import Joined


def plain(spec, width=8, depth=1):
    inner = [layer for _ in range(depth - 1) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(spec.shape[0], width), nn.ReLU(), *inner)


class Towers(nn.Module):
    def __init__(self, spec, width=8):
        super().__init__()
        self.towers = nn.ModuleList(nn.Linear(leaf.shape.numel(), width) for _, leaf in spec.items())
        self.names, self.join = list(spec.keys()), nn.Linear(len(self.towers) * Joined(width), 8)

    def forward(self, observation):
        flat = [observation[name].reshape(len(observation), -1).float() for name in self.names]
        return self.join(torch.cat([tower(x).tanh() for tower, x in zip(self.towers, flat)], -1))


def flat(spec):
    return nn.Flatten(0)


def number(spec):
    return 3
"""
CAMERA_ENV = """
import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict


class Camera(gymnasium.Env):
    observation_space = Dict(image=Box(0, 255, (9, 9, 2), np.uint8), pose=Box(-1, 1, (3,), np.float32))
    action_space = Box(-1, 1, (2,), np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action.sum()), False, False, {}
"""
SMALL = {"env": "native/Pendulum-v1", "hidden": [8, 8], "num_envs": 2, "rollout_steps": 4, "lr": 0.01}
REPLAY = {"warmup_steps": 0, "batch_size": 8, "updates_per_step": 0.25, "buffer_size": 64}
MEMORY = {"memory_size": 8, "sequence_length": 2}
IMAGES = {"env": "camera.py:Camera", "channels": [4, 4], "image_features": 8}
RESNET = IMAGES | {"images": "impala", "resnet_blocks": 1}
CARTPOLE = {"env": "native/CartPole-v1"}
RELU = {"activation": "relu"}


@pytest.fixture(scope="module", autouse=True)
def own_code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "evolving_networks.py").write_text(OWN_NETWORKS)
    (folder / "camera.py").write_text(CAMERA_ENV)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        yield


def learn(algorithm, rounds):
    with closing(algorithm.source()) as source:
        for _ in range(rounds):
            for batch in source.advance():
                assert all(torch.stack(list(m.values())).isfinite().all() for m in algorithm.update(batch))


def parent_and_child(name, given, changes):
    """An algorithm that has learned a little, and its transplant into changed networks."""
    kind = registry.find(name)
    given = SMALL | (REPLAY if hasattr(kind.Config, "warmup_steps") else {}) | given
    parent = kind(settings.validate(name, kind.Config, given, {}))
    learn(parent, 2)
    child = kind(settings.validate(name, kind.Config, dataclasses.asdict(parent.config) | changes, {}))
    transplant(parent, child)
    return parent, child


@torch.no_grad()
def outputs(algorithm):
    """Of the actor, the critic and their targets, over six steps of the same episodes."""
    with algorithm.task.maker(3)() as env:
        env.seed(0)
        steps = env.rollout(6)
    algorithm.eval()
    steps["memory"] = torch.zeros(3, 6, algorithm.trunk.state_size)
    features, actor = algorithm.trunk(steps)[0], algorithm.actor_policy.actor
    if hasattr(actor, "_action_values"):
        return [actor.network(features)]
    if hasattr(algorithm, "critic"):
        return [actor(features).mode, algorithm.critic(features)]
    critics = [part for name, part in algorithm.loss.named_children() if "critic" in name]
    return [actor(features).mode, *(critic(features, steps["action"]) for critic in critics)]


UNCHANGED = [
    ("a2c", {}, {"hidden": [20, 8]}),
    ("a2c", {}, {"hidden": [8, 12]}),
    ("a2c", RELU, {"hidden": [8, 8, 8]}),
    ("td3", {}, {"hidden": [12, 16]}),
    ("td3", {}, {"hidden": [8, 8, 8]}),
    ("crossq", {}, {"hidden": [12, 16]}),
    ("rainbow", CARTPOLE | {"atoms": 5}, {"hidden": [12, 16]}),
    ("td3", IMAGES, {"channels": [8, 4]}),
    ("td3", IMAGES, {"channels": [4, 8]}),
    ("td3", IMAGES, {"image_features": 12}),
    ("crossq", IMAGES, {"image_features": 12}),
    ("a2c", RESNET, {"channels": [8, 12]}),
    ("a2c", RESNET, {"resnet_blocks": 2}),
    ("td3", IMAGES | {"encoder": "mlp", "latent_size": 8}, {"latent_size": 12, "image_features": 16}),
    ("td3", {"encoder": "simba", "latent_size": 8, "simba_blocks": 1}, {"simba_blocks": 2}),
    ("a2c", MEMORY | {"memory": "lstm", "memory_layers": 2}, {"memory_size": 12}),
    ("td3", MEMORY | IMAGES | {"memory": "gru"}, {"memory_size": 12, "image_features": 12}),
    ("a2c", MEMORY | {"memory": "transformer"}, {"memory_layers": 3}),
    ("td3", {"encoder": "evolving_networks:plain"}, {"encoder_options": {"width": 12}}),
    ("a2c", {"encoder": "evolving_networks:plain"}, {"encoder_options": {"depth": 2}}),
    ("a2c", IMAGES | {"encoder": "evolving_networks:Towers"}, {"encoder_options": {"width": 12}}),
]


@pytest.mark.parametrize(("name", "given", "changes"), UNCHANGED)
def test_growing_leaves_the_function_unchanged_and_the_new_weights_learn(name, given, changes):
    parent, child = parent_and_child(name, given, changes)
    assert sum(map(torch.numel, child.parameters())) > sum(map(torch.numel, parent.parameters()))
    assert_close(outputs(child), outputs(parent), atol=1e-5, rtol=1e-4)
    trained = [weight for weight in child.parameters() if weight.requires_grad]
    zeros = sum(int((weight == 0).sum()) for weight in trained)
    learn(child.train(), 2)
    assert sum(int((weight == 0).sum()) for weight in trained) < zeros


CHANGED = [
    ("a2c", {}, {"hidden": [4]}),
    ("crossq", {}, {"hidden": [8, 8, 8]}),
    ("a2c", IMAGES, {"kernels": [2, 4]}),
    ("a2c", IMAGES, {"channels": [4, 4, 4]}),
    ("a2c", RESNET, {"channels": [4]}),
    ("td3", {"encoder": "simba", "latent_size": 8}, {"latent_size": 12}),
    ("td3", MEMORY | {"memory": "lstm"}, {"memory_layers": 2, "memory_size": 4}),
    ("a2c", MEMORY | {"memory": "transformer"}, {"memory_size": 12}),
    ("sac", {}, {"activation": "elu"}),
    *(("sac", {"optimizer": rule}, {"hidden": [12, 4, 4]}) for rule in ("adamw", "lion", "adafactor", "sgd")),
]


@pytest.mark.parametrize(("name", "given", "changes"), CHANGED)
def test_other_changes_keep_the_output_layer_and_go_on_learning(name, given, changes):
    parent, child = parent_and_child(name, given, changes)
    old, new = (each.actor_policy.actor.network.layers[-1] for each in (parent, child))
    assert_close(new.weight[:, :4], old.weight[:, :4], atol=0, rtol=0)
    learn(child, 1)


def test_a_wider_transformer_keeps_each_head_apart():
    pair = parent_and_child("a2c", MEMORY | {"memory": "transformer"}, {"memory_size": 12})
    old, new = (each.trunk.memories[0].memory.blocks[0].key_value.bias.view(8, -1) for each in pair)
    assert_close(new[:, :2], old, atol=0, rtol=0)


def test_a_larger_kernel_computes_the_same_on_the_positions_that_are_left():
    pair = parent_and_child("a2c", IMAGES, {"kernels": [4, 3]})
    old, new = (each.trunk.encoders[0].parts[0].network.layers for each in pair)
    image = torch.rand(1, 2, 9, 9)
    assert_close(new[:4](image), old[:4](image)[..., :4, :4])
    assert_close(new[-2].weight.view(8, 4, 4, 4), old[-2].weight.view(8, 4, 5, 5)[..., :4, :4])


def test_adams_moments_follow_their_weights():
    parent, child = parent_and_child("a2c", {}, {"hidden": [12, 8, 8]})

    def moments(algorithm, layer):
        index = [weight is algorithm.critic.layers[layer].weight for weight in algorithm.optimizer.parameters]
        return algorithm.optimizer.state_dict()["moments"][str(index.index(True))]

    old, new = moments(parent, 2), moments(child, 2)
    assert new["step"] == old["step"] == 2
    assert_close(new["exp_avg"], torch.cat((old["exp_avg"], torch.zeros(8, 4)), 1), atol=0, rtol=0)
    assert_close(new["exp_avg_sq"][:, :8], old["exp_avg_sq"], atol=0, rtol=0)
    assert_close(new["exp_avg_sq"][:, 8:], old["exp_avg_sq"].mean().expand(8, 4))
    assert_close(moments(child, -1), moments(parent, -1), atol=0, rtol=0)


def test_weight_noise_has_the_size_asked_for_and_spares_targets_and_biases():
    parent, child = parent_and_child("td3", {"hidden": [64, 64]}, {})
    add_noise(child, 0.1)
    for (name, new), old in zip(child.named_parameters(), parent.parameters(), strict=True):
        share = float((new - old).norm().detach() / old.norm().detach())
        assert share == (pytest.approx(0.1, rel=0.3) if new.requires_grad and "weight" in name else 0), name


def test_an_own_network_trains_and_loads_from_another_folder(tmp_path, monkeypatch):
    own = {"encoder": "evolving_networks.py:plain", "encoder_options": {"width": 16}}
    trainer = train(
        "ppo", env="probe/Cue", steps=1024, rollout_steps=16, lr=0.003, out=tmp_path / "run", **own
    )
    monkeypatch.chdir(tmp_path)
    loaded = Trainer.load("run")
    assert loaded.algorithm.trunk.out_features == 16
    assert loaded.evaluate(20) == trainer.evaluate(20) == [1.0] * 20


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"encoder": "simbaa"}, "should be none, mlp, simba or module:factory"),
        ({"encoder": "evolving_networks:missing"}, "Cannot load evolving_networks:missing"),
        ({"encoder": "evolving_networks:number"}, "returned a int, not an nn.Module"),
        ({"encoder": "evolving_networks:flat"}, r"should give \[2, features\] for 2 observations, not \[6\]"),
        ({"encoder": "evolving_networks:plain", "encoder_options": {"widht": 3}}, "failed: TypeError.*widht"),
        ({"encoder_options": {"width": 3}}, "add --encoder module:factory"),
        (IMAGES | {"kernels": [3, 3, 3]}, "more kernels"),
        (IMAGES | {"kernels": [8, 8]}, "too small for kernels"),
    ],
)
def test_a_bad_network_setting_is_named(tmp_path, given, message):
    with pytest.raises(RunError, match=message):
        Trainer.create("ppo", out=tmp_path / "run", **SMALL | given)
    assert not any(tmp_path.iterdir())
