"""Adds algorithms.tar.xz to a folder that make.py has written: a tiny run of every algorithm.

    python tests/formats/make_algorithms.py tests/formats/NUMBER

Run it with the release that wrote that folder. Each run comes with observations, and with what its policy
did on them. The runs differ in their networks and options, so that together they hold every kind of state.
"""

import contextlib
import json
import runpy
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tensordict import TensorDict

import rl_trainers
from rl_trainers import offline

MAKE = runpy.run_path(str(Path(__file__).with_name("make.py")))
PENDULUM, size = MAKE["PENDULUM"], MAKE["size"]
# A learning rate that moves the weights well away from those of a new network with the same seed.
SMALL = MAKE["SMALL"] | {"lr": 0.03, "activation": "tanh"}
REPLAY = SMALL | MAKE["REPLAY"] | {"updates_per_step": 0.5}
CARTPOLE = {"env": "native/CartPole-v1"}
PIXELS = {"channels": [2], "image_features": 4}
SEQUENCES = {"memory_size": 4, "sequence_length": 2}
SWINGS = PENDULUM | {"dataset": "pendulum.rlb"}
CUES = {"env": "probe/Cue", "dataset": "algorithms/cues.rlb"}
FIXED = {"steps": 16, "hidden": [4], "log_every": 8, "batch_size": 4, "lr": 0.03, "activation": "tanh"}
TEXT = {"model": "model", "steps": 2, "lr": 0.05, "batch_size": 4, "threads": 1}
TEXT |= {"lora_rank": 1, "lora_modules": ["v_proj"]}
PROMPTS = TEXT | {"task": "prompts.jsonl", "reward": "exact", "max_new_tokens": 1}
REPLIES = TEXT | {"dataset": "algorithms/replies.jsonl"}
PAIRS = TEXT | {"dataset": "algorithms/pairs.jsonl"}


def cue(**options):
    return {"env": "probe/Cue", "env_options": options}


def team(**options):
    return {"env": "probe/TeamCue", "env_options": options}


# A run is named after its algorithm, with anything after a dot telling variants apart.
RUNS = {
    "ppo": SMALL | cue(action="hybrid", masked=True, delay=2) | SEQUENCES | {"memory": "lstm", "epochs": 1},
    "ppo.adaptive": SMALL | PENDULUM | {"kl_target": 0.01, "value_clip": 0.2, "curiosity": 0.1, "epochs": 2},
    "ppo.constrained": SMALL | {"env": "FrozenLake-v1", "cost_key": "prob", "cost_limit": 0.1, "epochs": 1},
    "pqn": SMALL | cue(masked=True) | {"epochs": 1},
    "a2c": SMALL
    | cue(observation="pixels")
    | PIXELS
    | {"shared_trunk": False, "optimizer": "rmsprop", "lr": 1e-4},
    "reinforce": SMALL | cue(action="multi-binary", observation="discrete") | {"lr_decay_steps": 64},
    "impala": SMALL
    | cue(observation="dict", delay=2)
    | SEQUENCES
    | {"memory": "transformer", "workers": 0, "sync": True},
    "dqn": REPLAY | {"env": "probe/BitFlip", "env_options": {"bits": 3}, "hindsight": 0.8, "dueling": True},
    "c51": REPLAY
    | cue(observation="pixels")
    | PIXELS
    | {"atoms": 3, "images": "impala", "resnet_blocks": 1, "lr": 1e-3},
    "qr-dqn": REPLAY
    | cue(delay=2)
    | SEQUENCES
    | {"quantiles": 3, "memory": "gru", "burn_in": 1, "n_step": 2},
    "rainbow": REPLAY | CARTPOLE | {"atoms": 3, "normalize_observations": True},
    "sac": REPLAY | PENDULUM | {"prioritized": True, "schedules": {"lr": {0: 0.03, 64: 0.01}}},
    "sac.discrete": REPLAY | cue(masked=True) | {"encoder": "mlp", "latent_size": 4},
    "sac.sde": REPLAY | PENDULUM | {"sde": True},
    "xqc": REPLAY | PENDULUM | {"atoms": 3},
    "ddpg": REPLAY | PENDULUM | {"noise": "ornstein-uhlenbeck", "accumulate": 3},
    "td3": REPLAY | cue(action="hybrid") | {"critic_norm": "layer", "optimizer": "lion"},
    "redq": REPLAY | PENDULUM | {"critics": 3, "policy_delay": 2},
    "crossq": REPLAY | PENDULUM,
    "tqc": REPLAY | PENDULUM | {"quantiles": 4, "encoder": "simba", "latent_size": 4, "simba_blocks": 1},
    "dreamer": REPLAY
    | PENDULUM
    | SEQUENCES
    | {"groups": 2, "classes": 2, "bins": 5, "dreams": 4, "horizon": 2},
    "bc": FIXED | SWINGS,
    "cql": REPLAY | SWINGS | {"warmup_steps": 0, "samples": 2, "target_gap": 1, "offline_steps": 8},
    "cql.discrete": REPLAY | CUES | {"warmup_steps": 0},
    "iql": REPLAY | CUES | {"warmup_steps": 0},
    "td3-bc": REPLAY | SWINGS | {"warmup_steps": 0},
    "decision-transformer": FIXED | SWINGS | SEQUENCES | {"memory_layers": 1},
    "online-decision-transformer": REPLAY | SWINGS | SEQUENCES | {"memory_layers": 1, "offline_steps": 8},
    "gail": SMALL | SWINGS | {"epochs": 1, "discriminator_steps": 1},
    "fqe": REPLAY | SWINGS | {"policy": "ppo", "warmup_steps": 0},
    "neural-ucb": REPLAY | cue(),
    "neural-ts": REPLAY | cue(),
    "ippo": SMALL | {"env": "native/TicTacToe", "epochs": 1, "rollout_steps": 8},
    "mappo": SMALL | team(delay=2, absent=True) | SEQUENCES | {"memory": "gru", "epochs": 1},
    "iddpg": REPLAY | team(action="continuous") | {"share_weights": False},
    "maddpg": REPLAY | team(action={"pickers": "discrete", "movers": "continuous"}),
    "matd3": REPLAY | team(action="continuous"),
    "masac": REPLAY | team(action="continuous"),
    "idqn": REPLAY | {"env": "native/TicTacToe"},
    "vdn": REPLAY | team(masked=True),
    "qmix": REPLAY | team(delay=2) | SEQUENCES | {"memory": "gru", "mixer_size": 2, "mixer_hidden": [2]},
    "alphazero": REPLAY | {"env": "native/TicTacToe", "simulations": 3, "steps": 32},
    "grpo": PROMPTS | {"lora_rank": 0, "lora_modules": [], "kl_coef": 0.1},
    "token-ppo": PROMPTS,
    "expert-iteration": PROMPTS,
    "sft": REPLIES,
    "dpo": PAIRS,
    "reward-model": PAIRS,
    "ilql": REPLIES,
    "kto": PAIRS,
    "distill": TEXT | {"dataset": "algorithms/replies.jsonl", "teacher": "algorithms/grpo/model"},
}


@torch.no_grad()
def plays(trainer, run):
    """What the run does on the observations beside it, as one list of numbers. Memory is carried along."""
    if trainer.name == "fqe":
        return trainer.evaluate()
    policy = trainer.policy()
    if hasattr(trainer.config, "model"):
        return policy(torch.tensor([[3, 4, 2]])).logits.flatten().tolist()
    seen = TensorDict(load_file(f"{run}/seen.safetensors"), [16, 3]).unflatten_keys("/")
    carried, actions = {}, []
    for state in seen.unbind(1):
        acted = policy(state.clone().update(carried))
        carried = acted.get("next", {})
        actions += [leaf.flatten() for _, leaf in sorted(acted.select("action").flatten_keys().items())]
    return torch.cat(actions).tolist()


def sizes(trainer):
    snapshot = trainer.algorithm.snapshot()
    return {part: size(snapshot[part]) for part in ("weights", "optimizers")}


def write_data():
    colours = MAKE["WORDS"][3:]
    choices = [(f"{first} {last}", last, first) for first in colours for last in colours if first != last]
    tables = {
        "pairs": [{"prompt": p, "chosen": good, "rejected": bad} for p, good, bad in choices],
        "replies": [
            {"prompt": p, "completion": good, "reward": float(good == "red")} for p, good, _ in choices
        ],
    }
    for name, rows in tables.items():
        Path(f"algorithms/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with tempfile.TemporaryDirectory() as run:
        rl_trainers.train("a2c", out=run, quiet=True, **SMALL, **cue())
        offline.record(run, CUES["dataset"], episodes=12, epsilon=0.5)


def write_run(name):
    """Takes the first seed whose policy has more than one answer: a constant one would prove little."""
    for seed in range(40):
        recorded = train(name, seed)
        if len(recorded["plays"]) == 1 or len(set(recorded["plays"])) > 1:
            return recorded
        shutil.rmtree(f"algorithms/{name}")
    raise AssertionError(f"{name} always takes the same action")


def train(name, seed):
    run = f"algorithms/{name}"
    rl_trainers.train(name.partition(".")[0], out=run, quiet=True, seed=seed, **RUNS[name])
    trainer = rl_trainers.Trainer.load(run)
    if hasattr(trainer.config, "env"):
        with trainer.algorithm.task.maker(16)() as env:
            env.seed(0).rollout(3)
            seen = env.rollout(3).exclude("next", "action")
        save_file(
            {key: leaf.contiguous() for key, leaf in seen.flatten_keys("/").items()},
            f"{run}/seen.safetensors",
        )
    played = plays(trainer, run)
    assert played == plays(trainer, run), f"{name} does not play the same twice"
    assert trainer.algorithm.updates, f"{name} has not learned"
    return {"steps": trainer.steps, "updates": trainer.algorithm.updates, "plays": played, **sizes(trainer)}


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as place, contextlib.chdir(shutil.copytree(folder, f"{place}/copy")):
        Path("algorithms").mkdir()
        write_data()
        Path("algorithms/recorded.json").write_text(json.dumps({name: write_run(name) for name in RUNS}))
        MAKE["make_portable"]()
        with tarfile.open(folder / "algorithms.tar.xz", "x:xz", preset=9) as archive:
            archive.add("algorithms", filter=anonymous)
