import chess
import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rl_envs import check_env, make, native, probes, transforms
from rl_envs.native.cartpole import CartPole
from rl_specs import Bounded, from_gymnasium

OPTIONS = {
    "native/Model": {
        "model": lambda observation, action: (observation + action, -observation.square().sum(-1)),
        "starts": torch.arange(10.0).reshape(5, 2),
        "action_spec": Bounded(-1.0, 1.0, (2,)),
        "max_steps": 4,
    },
    "native/Bandit": {"features": torch.eye(5).tolist(), "labels": [0, 1, 2, 1, 0]},
    "probe/TeamCue": {"masked": True, "delay": 2, "absent": True},
    "probe/Cue": {"masked": True, "delay": 2, "action": "hybrid", "observation": "dict"},
}
IDS = [f"native/{name}" for name in native.ENVS] + [f"probe/{name}" for name in probes.ENVS]


def play(env, actions):
    moves = iter(actions)
    return env.rollout(len(actions), lambda state: state.set("action", torch.tensor([next(moves)])))[0]


@pytest.mark.parametrize("id", IDS)
def test_envs_keep_to_their_specs_and_resume_exactly(id):
    env, other = (make(id, 3, seed=seed, **OPTIONS.get(id, {})) for seed in (0, 1))
    env.rollout(7)
    other.load_state_dict(env.state_dict())
    rollout = env.rollout(30)
    assert env.restorable
    assert (rollout == other.rollout(30)).all()
    env.state_spec.assert_is_in(rollout)
    env.specs.step.assert_is_in(rollout["next"])
    check_env(env, steps=8)


def balance(observation):
    return (observation @ torch.tensor([0.1, 0.3, 3.0, 1.0]) > 0).long()


# The steps to take, and a policy that ends episodes both by the time limit and by the task.
CONTROL = {
    "CartPole-v1": (1200, lambda time, seen, random: balance(seen) if time < 500 else random),
    "Pendulum-v1": (450, lambda time, seen, random: 1.5 * random),
    "Acrobot-v1": (800, lambda time, seen, random: random * 0 + 1 if time < 500 else 2 * (seen[:, 5] > 0)),
    "MountainCar-v0": (600, lambda time, seen, random: random if time < 200 else 2 * (seen[:, 1] > 0)),
    "MountainCarContinuous-v0": (
        1300,
        lambda time, seen, random: 0.1 * random if time < 999 else 1.5 * seen[:, 1:].sign(),
    ),
}


@pytest.mark.parametrize("id", CONTROL)
def test_control_envs_follow_gymnasium_step_for_step(id):
    env, theirs = make(f"native/{id}", seed=0), gymnasium.make(id)
    assert env.observation_spec == from_gymnasium(theirs.observation_space)
    assert env.action_spec == from_gymnasium(theirs.action_space)
    state, endings, (steps, policy) = env.reset(), [], CONTROL[id]
    # Rounding errors grow exponentially near an unstable position, so the two are realigned now and then.
    # Gymnasium's continuous car rounds its state to float32 at every step.
    aligned_for = 1 if id == "MountainCarContinuous-v0" else 50
    for time in range(steps):
        if state["is_init"]:
            theirs.reset()
        if state["is_init"] or time % aligned_for == 0:
            theirs.unwrapped.state = env.full_state["physics"][0].numpy().copy()
        state["action"] = policy(time, state["observation"], env.action_spec.rand((1,)))
        observation, reward, *flags, _ = theirs.step(state["action"][0].numpy())
        transition, state = env.step(state)
        ours = transition["next"][0]
        np.testing.assert_allclose(ours["observation"], observation, rtol=1e-6, atol=1e-7)
        assert float(ours["reward"]) == pytest.approx(reward, rel=1e-6)
        assert [bool(ours["terminated"]), bool(ours["truncated"])] == flags
        endings += [tuple(flags)] * any(flags)
    assert set(endings) == ({(False, True)} if id == "Pendulum-v1" else {(False, True), (True, False)})


@pytest.mark.parametrize(
    ("id", "low", "high", "options"),
    [
        ("Acrobot-v1", [-np.pi, -np.pi, -12.5, -28], [np.pi, np.pi, 12.5, 28], {}),
        ("MountainCar-v0", [-1.2, -0.07], [0.6, 0.07], {}),
        ("MountainCar-v0", [-1.2, -0.07], [0.6, 0.07], {"goal_velocity": 0.04}),
        ("MountainCarContinuous-v0", [-1.2, -0.07], [0.6, 0.07], {"goal_velocity": 0.04}),
    ],
)
def test_walls_speed_limits_and_goals_are_gymnasiums_over_the_whole_state_space(id, low, high, options):
    env, theirs = make(f"native/{id}", **options), gymnasium.make(id, **options).unwrapped
    physics = np.random.default_rng(0).uniform(low, high, (1000, len(low)))
    actions = env.action_spec.rand((1000,), generator=torch.Generator().manual_seed(0))
    ours = env.transition({"physics": torch.from_numpy(physics)}, actions)
    for row, action in enumerate(actions.numpy()):
        theirs.state = physics[row].copy()
        _, reward, terminated, *_ = theirs.step(action)
        np.testing.assert_allclose(ours["physics"][row], np.array(theirs.state, float), rtol=1e-6, atol=1e-8)
        assert float(ours["reward"][row]) == pytest.approx(reward, rel=1e-6)
        assert bool(ours["terminated"][row]) == terminated
    assert ours["terminated"].any()


@pytest.mark.parametrize("id", CONTROL)
def test_control_envs_read_no_data_on_the_host(id):
    """Meta tensors have no data, so a branch on it, `.item()` or NumPy would raise."""
    env = make(f"native/{id}")
    for name, value in vars(env).items():
        if isinstance(value, torch.Tensor):
            setattr(env, name, value.to("meta"))
    state = {key: value.to("meta") for key, value in env.initial(5).items()}
    result = env.transition(state, env.action_spec.zero((5,)).to("meta"))
    assert (result["reward"].shape, result["reward"].dtype) == ((5,), torch.float32)


@pytest.mark.parametrize("id", ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"])
@pytest.mark.parametrize("action", [-1, 3])
def test_control_envs_refuse_an_action_that_they_do_not_have(id, action):
    with pytest.raises((ValueError, IndexError, RuntimeError), match=r"out of|actions are"):
        play(make(f"native/{id}"), [action])


def test_the_torch_cartpole_equals_the_numpy_one_that_serves_the_cpu():
    rollouts = [
        make(task, 16, seed=0, max_steps=25, transforms=chain).rollout(60)
        for chain in ([], [transforms.Repeat(2)])
        for task in ("native/CartPole-v1", CartPole)
    ]
    for host, anywhere in (rollouts[:2], rollouts[2:]):
        assert host["next", "truncated"].any()
        torch.testing.assert_close(host.to_dict(), anywhere.to_dict())


@pytest.mark.parametrize("steps", [9, 128, 140])
def test_a_long_rollout_of_many_envs_is_its_single_steps(steps):
    whole, single = (make("native/CartPole-v1", 600, seed=0) for _ in range(2))
    rollout = whole.rollout(steps)
    assert (rollout == torch.cat([single.rollout(1) for _ in range(steps)], 1)).all()
    assert rollout["observation"].is_contiguous()
    torch.testing.assert_close(rollout.to_dict(), make(CartPole, 600, seed=0).rollout(steps).to_dict())


def test_a_cart_that_leaves_the_track_terminates():
    env = make("native/CartPole-v1")
    physics = torch.tensor([[2.39, 1, 0, 0], [-2.39, -1, 0, 0], [2.39, 0, 0, 0]], dtype=torch.float64)
    assert env.transition({"physics": physics}, torch.zeros(3).long())["terminated"].tolist() == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("id", CONTROL)
def test_starts_fill_gymnasiums_ranges(id):
    theirs, starts = gymnasium.make(id).unwrapped, []
    theirs.reset(seed=0)
    for _ in range(2000):
        theirs.reset()
        starts.append(theirs.state)
    physics = make(f"native/{id}", seed=0).initial(2000)["physics"]
    np.testing.assert_allclose(physics.amax(0), np.max(starts, 0), rtol=0.01)
    np.testing.assert_allclose(physics.amin(0), np.min(starts, 0), rtol=0.01)


def test_pendulum_gradient_matches_finite_differences():
    def total(gain):
        env = make("native/Pendulum-v1", 4, seed=0)
        rollout = env.rollout(
            10, lambda state: state.set("action", gain * state["observation"][:, 1:2]), grad=True
        )
        return rollout["next", "reward"].double().sum()

    gain = torch.tensor(0.5, requires_grad=True)
    total(gain).backward()
    assert float(gain.grad) == pytest.approx(float(total(0.51) - total(0.49)) / 0.02, rel=1e-2)


def test_catch_draws_ball_and_paddle_and_pays_for_a_catch():
    env = make("native/Catch", 32, seed=0, size=5, scale=1)
    rollout = env.rollout(4, env.expert)
    assert rollout["next", "reward"].tolist() == [[0, 0, 0, 1]] * 32
    first = rollout["observation"][:, 0, ..., 0]
    assert first.sum(2).tolist() == [[255, 0, 0, 0, 255]] * 32
    assert (first[:, 4, 2] == 255).all()
    assert env.render().shape == (32, 5, 5, 3)
    still = env.rollout(4, lambda state: state.set("action", torch.ones(32).long()))
    assert torch.equal(still["next", "reward"][:, 3], (still["observation"][:, 0, 0, 2, 0] > 0) * 2.0 - 1)


def test_tictactoe_has_the_known_number_of_games():
    env = make("native/TicTacToe")
    state, totals = env.initial(1), torch.zeros(3)
    while len(state["player"]):
        parent, action = state["action_mask"].nonzero().unbind(1)
        result = env.transition({key: value[parent] for key, value in state.items()}, action)
        first = result["agent_reward"][result["terminated"], 0]
        totals += torch.stack([(first == outcome).sum() for outcome in (1, -1, 0)])
        state = {key: result[key][~result["terminated"]] for key in state}
    assert totals.tolist() == [131_184, 77_904, 46_080]


def test_connect_four_agrees_with_a_plain_implementation():
    def wins(stones):
        steps = ((0, 1), (1, 0), (1, 1), (1, -1))
        return any(
            all((r + k * a, c + k * b) in stones for k in range(4)) for r, c in stones for a, b in steps
        )

    rollout = make("native/ConnectFour", seed=0).rollout(600)[0]
    stones, turn = [set(), set()], 0
    for column, after in zip(rollout["action"].tolist(), rollout["next"].unbind(0), strict=True):
        stones[turn].add((5 - sum(c == column for _, c in stones[0] | stones[1]), column))
        assert set(map(tuple, after["observation"][..., 1].nonzero().tolist())) == stones[turn]
        assert after["action_mask"].tolist() == [(0, c) not in stones[0] | stones[1] for c in range(7)]
        assert after["reward"] == after["agent_reward"][turn] == -after["agent_reward"][1 - turn]
        assert after["reward"] == wins(stones[turn])
        assert after["done"] == (wins(stones[turn]) or len(stones[1]) == 21)
        stones, turn = ([set(), set()], 0) if after["done"] else (stones, 1 - turn)


@pytest.mark.parametrize(
    ("id", "actions"), [("TicTacToe", [4, 4]), ("TicTacToe", [-1]), ("ConnectFour", [0] * 7), ("Chess", [0])]
)
def test_an_illegal_move_is_refused(id, actions):
    with pytest.raises(ValueError, match="illegal"):
        play(make(f"native/{id}"), actions)


def play_chess(moves, fen=None):
    env, names = make("native/Chess", fen=fen), iter(moves.split())
    policy = lambda state: state.set("action", torch.tensor([env.call("legal_actions")[0][next(names)]]))  # noqa: E731
    return env.rollout(len(moves.split()), policy)[0]


def test_black_is_paid_for_the_fools_mate():
    game = play_chess("f2f3 e7e5 g2g4 d8h4")
    assert game["player"].tolist() == [0, 1, 0, 1]
    assert game["next", "terminated"].tolist() == [False, False, False, True]
    assert game["next", "reward"].tolist() == [0, 0, 0, 1]
    assert game["next", "agent_reward"][3].tolist() == [-1, 1]


def test_black_sees_and_plays_the_mirrored_game():
    fen = "r3k2r/1P6/8/3pP3/8/8/8/R3K2R w Kq d6 3 9"
    for white, black in [("b7a8n", "b2a1n"), ("e5d6", "e4d3"), ("e1g1", "e8g8")]:
        ours, mirrored = play_chess(white, fen), play_chess(black, chess.Board(fen).mirror().fen())
        assert ours["action"] == mirrored["action"]
        assert ours["action_mask"].sum() == chess.Board(fen).legal_moves.count()
        assert torch.equal(ours["observation"][..., :19], mirrored["observation"][..., :19])
    assert ours["observation"][0, 5, 3, 12:].tolist() == pytest.approx([1, 0, 0, 1, 1, 0.03, 0, 0])


def test_threefold_repetition_is_a_draw():
    game = play_chess("g1f3 g8f6 f3g1 f6g8 " * 2)["next"]
    assert game["terminated"].tolist() == [False] * 7 + [True]
    assert not game["agent_reward"].any()


def test_a_model_env_has_latent_states_terminations_and_gradients():
    def model(latent, action):
        moved = latent["place"] + action
        return latent.clone().set("place", moved), 2 * moved, moved[:, 0] >= 3

    starts = TensorDict({"place": torch.zeros(1, 1)}, [1])
    env = make("native/Model", 2, model=model, starts=starts, action_spec=Bounded(0.0, 1.0, (1,)))
    speed = torch.ones(2, 1, requires_grad=True)
    rollout = env.rollout(4, lambda state: state.set("action", speed), grad=True)
    assert rollout["next", "reward"][0].tolist() == [2, 4, 6, 2]
    rollout["next", "reward"].sum().backward()
    assert speed.grad.tolist() == [[14], [14]]
    env.set_starts(starts + 1)
    assert env.reset()["observation", "place"].tolist() == [[1], [1]]
    with pytest.raises(ValueError, match="new starts"):
        env.set_starts(torch.zeros(3, 2))


def test_a_bandit_pays_for_the_label_or_from_the_table():
    features = np.arange(4, dtype=np.float32)[:, None]
    rollout = make("native/Bandit", 16, seed=0, features=features, labels=[2, 0, 1, 2]).rollout(8)
    row = rollout["observation"][..., 0].long()
    assert torch.equal(rollout["next", "reward"] == 1, torch.tensor([2, 0, 1, 2])[row] == rollout["action"])
    assert rollout["next", "terminated"].all()
    rollout = make("native/Bandit", 16, features=features, rewards=torch.arange(8).reshape(4, 2)).rollout(8)
    assert torch.equal(rollout["next", "reward"], 2 * rollout["observation"][..., 0] + rollout["action"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either"),
        ({"labels": [0, 1]}, "3 rows"),
        ({"labels": [0.5, 1, 1]}, "integers"),
        ({"labels": [-1, 1, 1]}, "integers"),
        ({"rewards": [[0, 1], [1, 0], [1, np.nan]]}, "NaN"),
    ],
)
def test_a_bandit_explains_bad_data(options, message):
    with pytest.raises(ValueError, match=message):
        make("native/Bandit", features=torch.eye(3), **options)
