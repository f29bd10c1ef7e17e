"""Algorithms that post-train language models. They need the `llm` extra."""

from importlib.util import find_spec

from ...errors import RunError

if not (find_spec("rl_llm") and find_spec("transformers") and find_spec("peft")):
    raise RunError("Language models need rl-llm, transformers and peft. In a clone: pip install '.[llm]'")
