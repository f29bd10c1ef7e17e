"""Batches that live on a GPU stay there."""

import numpy as np
import pytest
import torch
from counting_simulators import CountingEnv, CountingGym, CountingIsaacGym, CountingIsaacLab
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rl_envs import Transform, check_env, make, wrap

pytestmark = pytest.mark.cuda
RESIDENT = {"isaac lab": CountingIsaacLab, "isaac gym": CountingIsaacGym}


class HostCopies(TorchDispatchMode):
    """Lists the operations that take a GPU tensor and give a CPU one."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given, made = ({x.device.type for x in tree_leaves(t) if torch.is_tensor(x)} for t in (args, result))
        if "cuda" in given and "cpu" in made:
            self.found.append(function)
        return result


def ones(env):
    return lambda state: state.set("action", env.action_spec.zero((3,)) + 1)


@pytest.mark.parametrize("name", RESIDENT)
@pytest.mark.cuda(real=True)
def test_a_resident_batch_is_never_copied_to_the_host(name):
    env, twin = (wrap(RESIDENT[name](device), transforms=[Transform()]) for device in ("cuda", "cpu"))
    with HostCopies() as copies:
        rollout = env.rollout(13, ones(env))
        random = env.rollout(5)
        assert copies.found == []
        rollout["action"].cpu()
        assert len(copies.found) == 1
    assert all(value.is_cuda for part in (rollout, random) for value in part.values(True, True))
    assert (rollout.cpu() == twin.rollout(13, ones(twin))).all()


def test_a_resident_batch_is_not_moved_silently():
    with pytest.raises(ValueError, match="tensors are on cuda:0"):
        wrap(CountingIsaacLab("cuda"), device="cpu")


@pytest.mark.parametrize(("id", "workers"), [(CountingEnv, 0), (CountingGym, 0), (CountingGym, 1)])
def test_results_arrive_on_the_device_asked_for(id, workers):
    with make(id, 3, workers=workers, seed=0, device="cuda") as env, make(id, 3, seed=0) as twin:
        rollout, expected = env.rollout(13, ones(env)), twin.rollout(13, ones(twin))
    assert all(value.is_cuda for value in rollout.values(True, True))
    np.testing.assert_array_equal(rollout["next", "observation"].cpu(), expected["next", "observation"])


@pytest.mark.parametrize("id", ["CartPole-v1", "native/Pendulum-v1"])
def test_seeding_and_saving_hold_on_the_gpu(id):
    env = make(id, 3, device="cuda")
    check_env(env, steps=30)
    assert env.restorable
