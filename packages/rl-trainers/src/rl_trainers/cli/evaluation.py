"""`rl eval`."""

import argparse
from pathlib import Path
from typing import Any

from ..errors import RunError
from ..reporting.files import file_kind
from ..runs.json_text import to_json
from .arguments import count, parse_for_run


def evaluate(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", help="The run folder.")
    parser.add_argument("--episodes", type=count, metavar="N", help="(default: the run's eval_episodes)")
    parser.add_argument("--seed", type=count, help="(default: derived from the run's seed)")
    parser.add_argument("--device", default="cpu", help="(default: cpu)")
    parser.add_argument("--checkpoint", metavar="STEP", help="A saved step, or best. (default: the last)")
    parser.add_argument("--env", metavar="ID", help="Another env to play in, for this call alone.")
    parser.add_argument("--env-options", metavar="YAML", help="Its options, or changes to the run's own.")
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    parser.add_argument("--video", metavar="FILE", type=Path, help="Also film one episode, as MP4 or GIF.")
    parser.add_argument("--replies", action="store_true", help="Also show what a language model replied.")
    options = parse_for_run(parser, arguments, scores=True)
    if options.episodes == 0:
        raise RunError("An evaluation needs at least one episode, not 0.")
    if options.video:
        file_kind(options.video, (".mp4", ".gif"))

    from ..core.evaluation import summarize
    from ..core.trainer import Trainer
    from ..reporting.video import Studio

    trainer = Trainer.load(
        options.run, device=options.device, checkpoint=options.checkpoint, **_other_env(options)
    )
    player: Any = getattr(trainer.algorithm, "player", None)
    if options.replies and (player is None or getattr(trainer.algorithm, "scores_sequences", False)):
        raise RunError(f"--replies needs a language model that plays a --task, and {options.run} has none.")
    studio = Studio(trainer) if options.video else None
    returns = trainer.evaluate(options.episodes, seed=options.seed)
    found = summarize(returns)
    mean, deviation, cut = found["eval_return"], found["eval_return_std"], found.get("eval_cut", 0)
    tracked = {name.removeprefix("eval/"): value for name, value in found.items() if name.startswith("eval/")}
    filmed = {"video_return": studio.film(options.video, options.seed)} if studio else {}
    replies = player.replies() if options.replies else []
    if options.json:
        more = filmed | ({"replies": replies} if replies else {})
        scores = {"mean_return": mean, "std_return": deviation, "returns": returns, "cut": cut}
        lengths = {"mean_length": found["eval_length"]} if "eval_length" in found else {}
        print(to_json(scores | lengths | {"tracked": tracked, "steps": trainer.steps} | more))
        return
    for reply in replies:
        print(*(f"{each['role']}: {each.get('content')!r}" for each in reply["messages"]), sep="\n")
        print(f"reward: {reply['reward']}\n")
    spread = f"deviation {deviation:,.2f}, {min(returns):,.2f} to {max(returns):,.2f}"
    print(f"Mean return {mean:,.2f} over {len(returns)} episodes ({spread}), at step {trainer.steps:,}.")
    if cut:
        limit = vars(trainer.config)["eval_max_steps"]
        print(
            f"{cut} of them were cut short at eval_max_steps ({limit:,}), and count with their return so far."
        )
    if tracked:
        print("Means over episodes:", ", ".join(f"{name} {value:,.4g}" for name, value in tracked.items()))
    if filmed:
        print(f"Filmed an episode of return {filmed['video_return']:,.2f} in {options.video}")


def _other_env(options: argparse.Namespace) -> dict[str, Any]:
    """The settings that --env and --env-options stand for."""
    from ..config.settings import parse_yaml, read_settings

    if options.env is None and options.env_options is None:
        return {}
    given = parse_yaml(options.env_options or "{}", "--env-options")
    if not isinstance(given, dict):
        raise RunError("--env-options should be a mapping, such as '{max_episode_steps: 100}'.")
    saved = read_settings(Path(options.run, "config.yaml"))
    if "simba_blocks" not in saved:
        raise RunError(f"{options.run} acts in no env, so it takes no --env or --env-options.")
    kept = saved.get("eval_env_options") or {} if options.env is None else {}
    return {
        "eval_env": options.env or saved.get("eval_env"),
        "eval_env_options": kept | given,
        "eval_every": 0,
    }
