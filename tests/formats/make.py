"""Writes small files of each stored format, as this release does, for later releases to read.

    python tests/formats/make.py tests/formats/NUMBER

Run it once for a new format. The folders of released formats are never made again.
"""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from tensordict import TensorDict

import rl_buffers as b
import rl_specs as s
import rl_trainers
from rl_trainers import cli, evolution, offline
from rl_trainers.runs.state_file import load_state, save_state

SMALL = {"steps": 16, "num_envs": 2, "rollout_steps": 4, "hidden": [4], "log_every": 8, "eval_episodes": 1}
REPLAY = SMALL | {"buffer_size": 32, "batch_size": 4, "warmup_steps": 8}
PENDULUM = {"env": "Pendulum-v1", "env_options": {"max_episode_steps": 5}}
WORDS = ["<end>", "<unk>", "?", "red", "green", "blue"]
RUNS = {
    "ppo": SMALL | PENDULUM | {"epochs": 1, "eval_every": 8},
    "dqn": REPLAY | {"env": "native/CartPole-v1", "prioritized": True, "n_step": 2},
    "sac": REPLAY | PENDULUM | {"memory": "gru", "memory_size": 4, "sequence_length": 2},
    "iql": REPLAY | PENDULUM | {"dataset": "pendulum.rlb", "warmup_steps": 0},
    "mappo": SMALL | {"env": "probe/TeamCue", "epochs": 1},
    "grpo": {"model": "model", "task": "prompts.jsonl", "reward": "exact", "steps": 2, "lr": 0.05}
    | {"lora_rank": 1, "lora_modules": ["v_proj"], "batch_size": 4, "max_new_tokens": 1, "threads": 1},
}
SWEEP = "sweep a2c --env native/CartPole-v1 --hidden [4] --num-envs 2 --steps 16 --out sweep"


def counting(steps=12):
    """Two streams in episodes of four steps. Stream r at time t observes 100 r + t, and gets reward t."""
    time = torch.arange(steps).expand(2, steps)
    seen = (time + torch.tensor([[0], [100]])).float().unsqueeze(-1)
    following = {"observation": seen + 1, "reward": time.float(), "terminated": time % 4 == 3}
    return TensorDict(observation=seen, action=time % 3, next=following, batch_size=[2, steps])


def write_buffers():
    """Returns the ids that each buffer draws next."""
    options = {
        "steps": {},
        "prioritized": {"sampler": b.Prioritized(alpha=1, beta=1), "unit": b.NStep(2, gamma=0.5)},
        "slices": {"sampler": b.WithoutReplacement(), "unit": b.Slices(3)},
        "frames": {"storage": b.Storage(once="observation"), "frame_stack": b.FrameStack(2)},
        "top": {"eviction": b.TopK(("next", "reward"))},
    }
    buffers = {name: b.ReplayBuffer(16, seed=0, **each) for name, each in options.items()}
    for name, buffer in buffers.items():
        for step in counting(10).unbind(1):
            buffer.add(step, priority=step["next", "reward"] + 1 if name == "prioritized" else None)
    buffers["text"] = b.ReplayBuffer(4, seed=0, storage=b.Storage(compress=True, ragged="tokens"))
    buffers["text"].extend([{"tokens": torch.arange(n), "note": {"é": [n, None]}} for n in (1, 2, 3)])
    drawn = {}
    for name, buffer in buffers.items():
        buffer.sample(2)
        buffer.save(f"{name}.rlb")
        drawn[name] = buffer.sample(3)["index"].tolist()
    return drawn


def write_maps():
    table, forest = b.TensorMap(), b.Forest(gamma=1.0)
    table[torch.tensor([[0, 1], [1, 1]])] = torch.tensor([5.0, 7.0])
    table.save("map.rlb")
    forest.extend(counting(4)[0])
    forest.extend(counting(2)[0])
    forest.save("forest.rlb")


def write_spec():
    choices = {"one": s.Categorical(3), "many": s.MultiCategorical([2, 4]), "hot": s.OneHot(5)}
    reals = {"box": s.Bounded(-1.0, torch.tensor([1.0, 2.0])), "free": s.Unbounded((3,))}
    spec = s.Composite(**reals, flags=s.Binary(2), choices=s.Composite(**choices))
    Path("spec.json").write_text(s.to_json(spec))


def write_model():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    turn = "{{ m.content }} {{ '<end> ' if m.role == 'assistant' else '? ' }}"
    options = {"eos_token": "<end>", "chat_template": "{% for m in messages %}" + turn + "{% endfor %}"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options).save_pretrained("model")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), eos_token_id=0, initializer_range=0.3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    rows = [{"prompt": f"{first} {last}", "answer": last} for first in WORDS[3:] for last in WORDS[3:]]
    Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def size(tree):
    """The sum of the magnitudes of all real numbers in tensors, however they are named and nested."""
    if isinstance(tree, torch.Tensor):
        return float(tree.abs().sum()) if tree.is_floating_point() else 0.0
    parts = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ()
    return sum(map(size, parts))


@torch.no_grad()
def answers(trainer, state):
    """What the policy does in a state of nested lists, as one list of numbers."""
    if "tokens" in state:
        return trainer.policy()(torch.tensor(state["tokens"])).logits.flatten().tolist()

    def tensors(node):
        return {k: tensors(v) for k, v in node.items()} if isinstance(node, dict) else torch.tensor(node)

    acted = trainer.policy()(TensorDict(tensors(state), [len(state["is_init"])])).select("action")
    return [x for _, leaf in sorted(acted.flatten_keys().items()) for x in leaf.flatten().tolist()]


def described(trainer):
    state = {"tokens": [[3, 4, 2]]}
    if trainer.name != "grpo":
        with trainer.algorithm.task.maker(6)() as env:
            env.seed(0).rollout(2)
            steps = env.rollout(1)[:, 0].exclude("next", "action")
        state = json.loads(json.dumps(steps.to_dict(), default=torch.Tensor.tolist))
    optimizers = size(trainer.algorithm.snapshot()["optimizers"])
    return {
        "steps": trainer.steps,
        "optimizers": optimizers,
        "state": state,
        "answers": answers(trainer, state),
    }


def write_sharded():
    Path("sharded.yaml").write_text(json.dumps(RUNS["grpo"] | {"shard": True}))
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    train = "-m rl_trainers train grpo --config sharded.yaml --out sharded"
    subprocess.run([sys.executable, *torchrun.split(), *train.split()], check=True)
    Path("sharded.yaml").unlink()
    return described(rl_trainers.Trainer.load("sharded"))


def write_runs():
    assert cli.main([*SWEEP.split(), "--seed", "1"]) == 0
    runs = {"sharded": write_sharded()}
    for name, settings in RUNS.items():
        runs[name] = described(rl_trainers.train(name, out=name, quiet=True, **settings))
        if name == "ppo":
            returns = offline.record("ppo", "pendulum.rlb", episodes=3, noise_scale=0.5)
    settings = SMALL | PENDULUM | {"population": 2, "generation_steps": 8}
    population = evolution.Population.create("a2c", out="population", **settings).run(quiet=True)
    runs["population/best"] = described(rl_trainers.Trainer.load(population.best))
    history = [[[each.name, each.parent, each.genes["lr"]] for each in all_] for all_ in population.history]
    return {"runs": runs, "dataset_returns": returns, "history": history}


def make_portable():
    """Paths become relative to this folder, from which the tests open the runs."""
    here = str(Path.cwd())
    for path in list(Path().rglob("*")):
        if path.name.endswith((".lock", ".log", "README.md")):
            path.unlink()
        elif path.suffix in (".yaml", ".json"):
            path.write_text(path.read_text("utf-8").replace(f"{here}/", ""), "utf-8")
        elif path.suffix == ".safetensors" and here.encode() in path.read_bytes():
            state = load_state(path)
            save_state(state | {"settings": state["settings"].replace(f"{here}/", "")}, path)
        assert not path.is_file() or here.encode() not in path.read_bytes(), path


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    torch.manual_seed(0)
    try:
        with contextlib.chdir(folder):
            write_maps(), write_spec(), write_model()
            recorded = {"drawn": write_buffers(), **write_runs()}
            Path("recorded.json").write_text(json.dumps(recorded) + "\n")
            make_portable()
    except BaseException:
        shutil.rmtree(folder)
        raise
