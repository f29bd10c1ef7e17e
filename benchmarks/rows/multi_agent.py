"""The multi-agent algorithms, with random play beside them on each task."""

from torch.nn.functional import pad

from rl_envs.transforms import Map

from . import Row, random_return

NAVIGATION = {"env_options": {"n_agents": 3, "collisions": False}}
DISCRETE = {"env_options": NAVIGATION["env_options"] | {"continuous_actions": False}}
LISTENER = "pettingzoo/mpe/simple_speaker_listener-v4"
SPREAD = "pettingzoo/mpe/simple_spread-v4"
SELF_PLAY = {"num_envs": 64, "hidden": [64, 64], "lr": 2e-3}


class Muted(Map):
    """The speaker's message is the last three numbers that the listener observes."""

    def __init__(self) -> None:
        super().__init__(lambda seen: pad(seen[..., :-3], (0, 3)), ("observation", "listener"))


MUTED = {"transforms": [Muted]}


def random_play(env: str, target: float, settings: dict, variant: str = "", episodes: int = 32) -> Row:
    return Row("random", env, 0, target, settings, variant, True, episodes=episodes, measure=random_return)


ROWS = [
    random_play("vmas/navigation", 6, NAVIGATION),
    *(Row(name, "vmas/navigation", 40_000, 6, NAVIGATION, episodes=32) for name in ("ippo", "mappo")),
    *(
        Row(name, "vmas/navigation", 16_000, 6, NAVIGATION, episodes=32)
        for name in ("iddpg", "maddpg", "matd3", "masac")
    ),
    random_play("vmas/navigation", 6, DISCRETE, "discrete"),
    *(
        Row(name, "vmas/navigation", 24_000, 6, DISCRETE, "discrete", episodes=32)
        for name in ("idqn", "vdn", "qmix")
    ),
    Row("qmix", "probe/TwoStep", 6000, 8, episodes=1),
    Row("vdn", "probe/TwoStep", 6000, 8, control=True, episodes=1),
    # From each seat in turn against a random player, so random play scores 0 by symmetry.
    Row("ippo", "native/TicTacToe", 100_000, 0.6, SELF_PLAY | {"rollout_steps": 32}, episodes=400),
    Row(
        "idqn",
        "native/TicTacToe",
        60_000,
        0.6,
        SELF_PLAY | {"updates_per_step": 1 / 32},
        episodes=400,
    ),
    random_play(LISTENER, -50, {}, episodes=100),
    Row("mappo", LISTENER, 400_000, -25, first_seed=104, episodes=100),
    Row("mappo", LISTENER, 400_000, -25, MUTED, "muted", True, first_seed=104, episodes=100),
    random_play(SPREAD, -64, {}, episodes=100),
    Row("mappo", SPREAD, 1_000_000, -64, episodes=100),
]
