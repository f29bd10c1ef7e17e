"""`rl eval`."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from ..errors import RunError
from ..reporting.files import file_kind
from .arguments import count


def evaluate(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", help="The run folder.")
    parser.add_argument("--episodes", type=count, metavar="N", help="(default: the run's eval_episodes)")
    parser.add_argument("--seed", type=count, help="(default: derived from the run's seed)")
    parser.add_argument("--device", default="cpu", help="(default: cpu)")
    parser.add_argument("--checkpoint", metavar="STEP", help="A saved step, or best. (default: the last)")
    parser.add_argument("--json", action="store_true", help="Print mean_return and returns as JSON.")
    parser.add_argument("--video", metavar="FILE", type=Path, help="Also film one episode, as MP4 or GIF.")
    parser.add_argument("--replies", action="store_true", help="Also show what a language model replied.")
    options = parser.parse_args(arguments)
    if options.episodes == 0:
        raise RunError("An evaluation needs at least one episode, not 0.")
    if options.video:
        file_kind(options.video, (".mp4", ".gif"))

    from ..core.trainer import Trainer
    from ..reporting.video import Studio

    trainer = Trainer.load(options.run, device=options.device, checkpoint=options.checkpoint)
    player: Any = getattr(trainer.algorithm, "player", None)
    if options.replies and (player is None or getattr(trainer.algorithm, "scores_sequences", False)):
        raise RunError(f"--replies needs a language model that plays a --task, and {options.run} has none.")
    studio = Studio(trainer) if options.video else None
    returns = trainer.evaluate(options.episodes, seed=options.seed)
    mean = statistics.fmean(returns)
    filmed = {"video_return": studio.film(options.video, options.seed)} if studio else {}
    played = player.evaluated if options.replies else []
    replies = [{"messages": each.messages, "reward": each.reward} for each in played]
    if options.json:
        more = filmed | ({"replies": replies} if replies else {})
        print(json.dumps({"mean_return": mean, "returns": returns, "steps": trainer.steps} | more))
        return
    for reply in replies:
        print(*(f"{each['role']}: {each.get('content')!r}" for each in reply["messages"]), sep="\n")
        print(f"reward: {reply['reward']}\n")
    spread = f"{min(returns):,.2f} to {max(returns):,.2f}"
    print(f"Mean return {mean:,.2f} over {len(returns)} episodes ({spread}), at step {trainer.steps:,}.")
    if filmed:
        print(f"Filmed an episode of return {filmed['video_return']:,.2f} in {options.video}")
