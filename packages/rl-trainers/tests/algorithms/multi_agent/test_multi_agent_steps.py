"""What the members of a team are given to learn from, against plain loops."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

import rl_envs
from rl_specs import Categorical, Composite, Unbounded
from rl_trainers.algorithms.multi_agent.turns import Turns
from rl_trainers.config.registry import find

ENVS, PLAYERS = 3, 3


class Table(rl_envs.TensorEnv):
    """Players move in random order, everyone is paid at each move, and every observation is unique."""

    def __init__(self):
        state = Composite(observation=Unbounded(), player=Categorical(PLAYERS))
        specs = rl_envs.EnvSpecs(state, Categorical(2), outcome=Composite(agent_reward=Unbounded((PLAYERS,))))
        super().__init__(specs, num_envs=ENVS, max_steps=7)

    def initial(self, count):
        return {"observation": torch.rand(count), "player": torch.randint(PLAYERS, (count,))}

    def transition(self, state, action):
        count = len(action)
        outcome = {"agent_reward": torch.randint(9, (count, PLAYERS)).float(), "reward": torch.zeros(count)}
        return self.initial(count) | outcome | {"terminated": torch.rand(count) < 0.1}


def stamped(rollout):
    return rollout.set("env_id", torch.arange(len(rollout)).unsqueeze(1).expand(rollout.shape))


def team(name, **settings):
    algorithm = find(name)
    return algorithm(algorithm.Config(**{"num_envs": ENVS, "hidden": [8]} | settings))


def turns_of(env, **settings):
    task = SimpleNamespace(
        specs=env.specs, observation_spec=env.observation_spec, action_spec=env.action_spec
    )
    return Turns(task, find("idqn").Config(env="", num_envs=ENVS, **settings))


def own_turns(steps, player):
    """Observation, whether first, reward, next observation and the two flags of each closed turn."""
    closed, turn, moved = [], None, False
    for step in steps:
        after = step["next"]
        if step["is_init"]:
            turn, moved = None, False
        if step["player"] == player:
            turn, moved = [step["observation"].item(), not moved, 0.0], True
        if turn:
            turn[2] += after["agent_reward"][player].item()
            if after["done"] or after["player"] == player:
                seen = after["observation"].item() if after["player"] == player else turn[0]
                closed.append((*turn, seen, after["terminated"].item(), after["truncated"].item()))
                turn = None
    return closed


@pytest.mark.parametrize("length", [1, 2, 13])
def test_each_players_turns_join_up_across_rollouts_saves_and_restarts(length):
    env, rollouts = Table(), []
    layout, found = turns_of(env), [[] for _ in range(ENVS * PLAYERS)]
    keys = [
        "observation",
        "is_init",
        *(("next", k) for k in ("reward", "observation", "terminated", "truncated")),
    ]
    for number in range(26 // length):
        if number == 5:
            env.reset()
        rollouts.append(stamped(env.rollout(length)))
        for envs in ([2], [1, 0]):  # as asynchronous workers deliver them
            streams = layout.arrange(rollouts[-1][envs])
            valid = streams[streams["mask"]]
            for stream, *turn in zip(*(valid[key].tolist() for key in ["env_id", *keys]), strict=True):
                found[stream].append(tuple(turn))
        saved, layout = layout.state_dict(), turns_of(env)
        layout.load_state_dict(saved)
    whole = torch.cat(rollouts, 1)
    assert found == [own_turns(whole[row], player) for row in range(ENVS) for player in range(PLAYERS)]
    assert {turn[4:] for stream in found for turn in stream} >= {(False, False), (True, False), (False, True)}


@pytest.mark.parametrize("share_weights", [True, False])
@pytest.mark.parametrize(
    "env",
    [{"env": "native/TicTacToe"}, {"env": "probe/TeamCue", "env_options": {"delay": 4, "absent": True}}],
)
def test_a_member_relives_what_its_agents_remembered_when_they_acted(env, share_weights):
    ippo = team("ippo", **env, memory="gru", sequence_length=4, share_weights=share_weights)
    envs = ippo.task.maker(ENVS)()
    for _ in range(2):
        steps = ippo.layout.arrange(stamped(envs.rollout(12, ippo.behaviour)))
        for member in ippo.members:
            view = member.with_features(ippo.layout.view(member.group, steps))
            distribution = member.loss.actor(view["actor_features"])
            if "action_mask" in view:
                distribution = distribution.masked(view["action_mask"])
            valid = view["mask" if "mask" in view else "present"]
            assert_close(
                distribution.log_prob(view["draw"])[valid], view["log_prob"][valid], atol=1e-6, rtol=0
            )


def test_a_centralised_critic_sees_each_other_agent_that_is_present_and_not_itself():
    options = {"agents": 2, "absent": True, "action": {"a": "discrete", "b": "continuous"}}
    maddpg = team("maddpg", env="probe/TeamCue", env_options=options)
    steps, widths = TensorDict(batch_size=[3, 3]), [4, 2]
    present = [torch.rand(6, 3) < 0.7 for _ in widths]
    features, actions = ([torch.randn(6, 3, width) for width in sizes] for sizes in ([6, 6], widths))
    contexts = maddpg.context(steps, present, features, actions)
    assert [context.shape[-1] for context in contexts] == [member.context for member in maddpg.members]
    agents = list(itertools.product(range(2), repeat=2))
    for row, time, (place, (group, agent)) in itertools.product(range(3), range(3), enumerate(agents)):
        expected = []
        for other_group, other in agents[place + 1 :] + agents[:place]:
            at = 2 * row + other, time
            block = torch.cat([features[other_group][at], actions[other_group][at], torch.ones(1)])
            expected.append(block * present[other_group][at])
        assert_close(contexts[group][2 * row + agent, time], torch.cat(expected))


def test_maddpg_regresses_on_all_agents_target_actions():
    options = {"agents": 2, "delay": 1, "action": "continuous"}
    maddpg = team("maddpg", env="probe/TeamCue", env_options=options, share_weights=False, gamma=0.9)
    with torch.no_grad():
        for parameter in maddpg.parameters():
            parameter.normal_(std=0.3)
    rollout = stamped(maddpg.task.maker(ENVS)().rollout(2))
    seen, following = (steps["observation", "agent"].flatten(0, 1) for steps in (rollout, rollout["next"]))
    taken = maddpg.members[0].actions.from_env(rollout["action", "agent"].flatten(0, 1))
    planned = [member.loss.target_actor(following[:, i]).mode for i, member in enumerate(maddpg.members)]
    expected = {}
    for own, other in [(0, 1), (1, 0)]:
        loss, here = maddpg.members[own].loss, torch.ones(2 * ENVS, 1)
        now = torch.cat([seen[:, own], seen[:, other], taken[:, other], here], -1)
        later = torch.cat([following[:, own], following[:, other], planned[other], here], -1)
        goes_on = ~rollout["next", "terminated"].flatten()
        reward = rollout["next", "agent_reward", "agent"][..., own].flatten()
        target = reward + 0.9 * goes_on * loss.target_critic(later, planned[own]).flatten()
        expected[f"agent_{own}/critic_loss"] = (
            (loss.critic(now, taken[:, own]).flatten() - target).square().mean()
        )
    (metrics,) = maddpg.update(maddpg.layout.arrange(rollout).reshape(-1))
    assert_close({name: metrics[name] for name in expected}, expected)


def test_pooled_rewards_are_clipped_and_go_to_those_present():
    idqn = team("idqn", env="probe/Relay", team_reward=True, reward_clip=1.5)
    always = lambda state: state.set("action", {"agent": torch.ones(1, 3).long()})  # noqa: E731
    steps = idqn.layout.arrange(stamped(idqn.task.maker(1)().rollout(4, always)))
    view = idqn.layout.view(idqn.layout.groups[0], steps)
    assert view["next", "reward"].tolist() == [[1, 1.5, 0, 0], [0, 1.5, 1.5, 0], [0, 0, 1.5, 1]]
    assert (~view["next", "terminated"]).nonzero().tolist() == [[0, 0], [1, 1], [2, 2]]
