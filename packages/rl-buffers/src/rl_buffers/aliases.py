"""What flat dicts call the entries of a step, as in Stable-Baselines3, CleanRL and D4RL."""

from collections.abc import Collection

from .fields import DONE, REWARD, TERMINATED, TRUNCATED, Key, show

ALIASES: dict[Key, tuple[str, ...]] = {
    ("observation",): ("obs", "observations"),
    ("next", "observation"): ("next_obs", "next_observation", "next_observations", "real_next_obs"),
    ("action",): ("actions",),
    ("action_mask",): ("action_masks",),
    ("log_prob",): ("log_probs", "logprobs", "old_log_prob"),
    ("is_init",): ("episode_starts", "episode_start"),
    REWARD: ("reward", "rewards"),
    DONE: ("done", "dones"),
    TERMINATED: ("terminated", "terminations", "terminals"),
    TRUNCATED: ("truncated", "truncations", "timeouts"),
}


def renaming(keys: Collection[Key]) -> str:
    """A sentence that gives our name for each of the `keys` that has another library's, or nothing."""
    names = {key[0] for key in keys}
    pairs = [f"{name!r} to {show(key)}" for key, known in ALIASES.items() for name in known if name in names]
    advice = f" Rename {', '.join(pairs)}." if pairs else ""
    if names & set(ALIASES[DONE]) and not names & set(ALIASES[TERMINATED]):
        advice += f" Set {show(TERMINATED)} where an episode is done and did not time out."
    return advice
