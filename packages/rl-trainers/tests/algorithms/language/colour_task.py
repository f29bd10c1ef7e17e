"""A random model of a dozen words, and a task that it can learn in a few steps: name a thing's colour."""

import csv
import json

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import rl_trainers

COLOURS = {"sky": "blue", "grass": "green"}
FILLERS = ["the", "a", "my", "our"]
TEMPLATE = (
    "{% for m in messages %}{{ m.content }} {{ '<end> ' if m.role == 'assistant' else '? ' }}{% endfor %}"
)
# Held-out prompts are new orders of known words.
PROMPTS = [
    (f"{a} {b} {thing}", colour) for a in FILLERS for b in FILLERS for thing, colour in COLOURS.items()
]
OTHER = {"blue": "green", "green": "blue"}
REWARDS = """
def first_word(completion, answer):
    # The wrong colour costs, so that always naming one of them earns nothing.
    return {"blue": -1.0, "green": -1.0, answer: 1.0}.get(completion.partition(" ")[0], 0.0)

def flaky(completion, answer):
    if "sky" in completion:
        raise KeyError("the judge is down")
    return float("nan") if "grass" in completion else 1.0

def broken(completion):
    raise KeyError("the judge is down")

def constant(completion):
    return 1.0
"""


class ColourTask:
    def __init__(self, folder, tied=True):
        self.folder, self.model = folder, str(folder / "model")
        words = ["<end>", "<unk>", "?", *FILLERS, *COLOURS, *OTHER]
        splitter = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
        splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=splitter, eos_token="<end>", chat_template=TEMPLATE
        )
        tokenizer.save_pretrained(self.model)
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        others = {"max_position_embeddings": 32, "tie_word_embeddings": tied, "initializer_range": 0.08}
        torch.manual_seed(0)
        config = LlamaConfig(vocab_size=len(words), eos_token_id=0, **sizes, **others)
        LlamaForCausalLM(config).save_pretrained(self.model)
        self.teacher = str(folder / "teacher")
        LlamaForCausalLM(config).save_pretrained(self.teacher)
        tokenizer.save_pretrained(self.teacher)
        (folder / "rewards.py").write_text(REWARDS)
        self.prompts = self.write("prompts", [{"prompt": p, "answer": c} for p, c in PROMPTS])
        self.pairs = self.write(
            "pairs", [{"prompt": p, "chosen": c, "rejected": OTHER[c]} for p, c in PROMPTS]
        )
        # Mostly wrong, so that imitation alone fails.
        replies = [(p, reply, reply == c) for p, c in PROMPTS for reply in (c, OTHER[c], OTHER[c])]
        self.rated = self.write("rated", [{"prompt": p, "completion": c, "reward": r} for p, c, r in replies])

    def write(self, name, rows):
        path = self.folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    def reward(self, name="first_word"):
        return f"{self.folder / 'rewards.py'}:{name}"

    def settings(self, algorithm, **changes):
        task = {"task": self.prompts, "reward": self.reward(), "max_new_tokens": 2}
        own = {
            "sft": {"dataset": self.prompts},
            "dpo": {"dataset": self.pairs},
            "kto": {"dataset": self.pairs},
            "distill": {"task": self.prompts, "teacher": self.teacher, "max_new_tokens": 2},
            "reward-model": {"dataset": self.pairs},
            "ilql": {"dataset": self.rated, "batch_size": 32, "head_lr": 0.03, **task},
        }
        return {"model": self.model, "lr": 3e-3, "lora_rank": 8, **own.get(algorithm, task), **changes}

    def create(self, algorithm, out, **changes):
        return rl_trainers.Trainer.create(algorithm, out=out, **self.settings(algorithm, **changes))

    def train(self, algorithm, out, **changes):
        return self.create(algorithm, out, **changes).run(quiet=True)


def logged(run, column):
    with (run / "metrics.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file)]


def learned(trainer):
    return trainer.algorithm.snapshot()["weights"]
