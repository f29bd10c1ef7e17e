import ale_py
import cv2
import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rl_envs import make
from rl_envs import transforms as T
from rl_specs import Bounded, Unbounded

gymnasium.register_envs(ale_py)
EXACT = {"frameskip": 1, "repeat_action_probability": 0.0}


def applied(transform, images):
    return transform(TensorDict(observation=images, batch_size=images.shape[:1]))["observation"]


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("transform", "oracle"),
    [
        (T.Resize((8, 13)), lambda image: cv2.resize(image, (13, 8), interpolation=cv2.INTER_AREA)),
        (T.Resize(50, "bilinear"), lambda image: cv2.resize(image, (50, 50), interpolation=cv2.INTER_LINEAR)),
        (T.Grayscale(keep_channel=False), lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)),
        (T.Crop((5, 6), top=2), lambda image: image[2:7, 12:18]),
        (T.Permute((2, 0, 1)), lambda image: image.transpose(2, 0, 1)),
    ],
)
def test_images_match_opencv(transform, oracle):
    images = noise(2, 21, 30, 3)
    expected = np.stack([oracle(image) for image in images.numpy()])
    result = applied(transform, images)
    assert result.dtype == torch.uint8
    np.testing.assert_allclose(result.int(), expected, atol=1)
    assert torch.equal(applied(transform, images[0, None]), result[:1])


@pytest.mark.parametrize("transform", [T.Resize(5), T.Resize(5, "bilinear"), T.Crop(4), T.Grayscale()])
def test_frames_or_agents_before_the_image_are_kept_apart(transform):
    images = noise(2, 4, 9, 9, 3)
    assert torch.equal(applied(transform, images)[1], applied(transform, images[1]))


@pytest.mark.parametrize(
    "first", [[T.Permute((2, 0, 1))], [T.Grayscale(keep_channel=False), T.FrameStack(4)]]
)
def test_an_image_with_channels_first_is_refused(first):
    with pytest.raises(ValueError, match="channels or frames first"):
        make("probe/Cue", observation="pixels", transforms=[*first, T.Resize(8)])


def test_specs_follow_a_chain_of_image_transforms():
    chain = [
        T.ToFloat(),
        T.Crop(11),
        T.Resize(7),
        T.Grayscale(),
        T.FrameStack(3, dim=-1),
        T.Permute((2, 0, 1)),
    ]
    env = make("probe/Cue", 8, observation="pixels", transforms=chain)
    assert env.observation_spec == Bounded(0.0, 1.0, (3, 7, 7))
    observation = env.rollout(4)["observation"]
    env.observation_spec.assert_is_in(observation)
    assert (observation.min(), observation.max()) == (0, 1)


def test_an_encoder_is_frozen_and_stays_out_of_the_saved_state():
    model = nn.Sequential(nn.Conv2d(3, 4, 5, 5), nn.BatchNorm2d(4), nn.Dropout())
    encode = T.Encode(model, mean=0.5, std=0.25)
    env, plain = (
        make("probe/Cue", 4, seed=0, observation="pixels", transforms=each) for each in ([encode], [])
    )
    features, pixels = env.rollout(2, grad=True)["observation"], plain.rollout(2)["observation"]
    assert model.training
    assert env.observation_spec == Unbounded((16,))
    assert not features.requires_grad
    assert env.state_dict()["transforms"] == [{}]
    expected = model.eval()((pixels.flatten(0, 1).permute(0, 3, 1, 2) / 255 - 0.5) * 4)
    torch.testing.assert_close(features, expected.reshape(4, 2, 16))


@pytest.mark.heavy
def test_a_pretrained_encoder_rewards_the_goal_image():
    import transformers

    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    resize, encode = T.Resize(56, "bilinear"), T.Encode(model, output="pooler_output")
    plain = make("native/Catch", 4, seed=0)
    pixels = plain.rollout(5, plain.expert)["next", "observation"]
    goal = encode.features(applied(resize, pixels[:1, -1]))[0]
    env = make("native/Catch", 4, seed=0, transforms=[resize, encode, T.GoalDistance(goal)])
    rewards = env.rollout(5, env.expert)["next", "reward"]
    assert env.observation_spec == Unbounded((384,))
    assert torch.equal(rewards > -0.01, (pixels == pixels[0, -1]).flatten(2).all(-1))
    with pytest.raises(ValueError, match="output="):
        make("native/Catch", transforms=[resize, T.Encode(model)])


@pytest.mark.parametrize("colour", ["grayscale", "rgb"])
def test_the_atari_preset_matches_gymnasiums(colour):
    chain = T.atari(noops=1, sign_rewards=False)
    ours = make("ALE/Breakout-v5", seed=0, obs_type=colour, transforms=chain, **EXACT)
    theirs = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Breakout-v5", **EXACT), noop_max=1)
    theirs = gymnasium.wrappers.FrameStackObservation(theirs, 4)
    assert ours.observation_spec == Bounded(0, 255, (4, 84, 84), torch.uint8)
    rollout = ours.rollout(300)[0]
    first, _ = theirs.reset(seed=0)
    length = int(rollout["next", "done"].nonzero()[0]) + 1
    frames, rewards, ends, *_ = zip(
        *[theirs.step(int(action)) for action in rollout["action"][:length]], strict=True
    )
    assert rollout["next", "reward"][:length].tolist() == list(rewards)
    assert rollout["next", "terminated"][:length].tolist() == list(ends)
    # Gymnasium's last frame of an episode is stale, so it is left out. Ties may round either way.
    gap = np.abs(rollout["observation"][:length].int().numpy() - np.stack([first, *frames[:-1]]))
    assert gap.max() <= 1
    assert gap.mean() < 0.005


def test_the_atari_preset_ends_episodes_at_each_life():
    chain = T.atari(noops=3, end_of_life=True)
    env = make(
        "ALE/Breakout-v5", seed=0, obs_type="grayscale", info_keys=["lives"], transforms=chain, **EXACT
    )
    after = env.rollout(140, lambda state: state.set("action", torch.tensor([1])))["next"]
    assert after["info", "lives"][after["terminated"]].tolist()[:5] == [4, 3, 2, 1, 0]
    assert after["game_over"][after["terminated"]].tolist()[:5] == [False] * 4 + [True]


def test_the_atari_preset_refuses_to_skip_frames_twice():
    with pytest.raises(ValueError, match="frameskip=1"):
        make("ALE/Breakout-v5", transforms=T.atari()).reset()
