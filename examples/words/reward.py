"""The reward for prompts.jsonl: the word that was asked for, among as few others as possible."""


def score(completion, word):
    """`completion` is the model's reply, and `word` a column of the file."""
    return 1 / len(completion.split()) if word in completion.lower() else 0.0
