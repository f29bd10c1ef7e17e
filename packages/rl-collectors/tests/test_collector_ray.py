"""A real Ray cluster of two nodes on loopback."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from collector_parts import Counting, Reporter, assert_unbroken, eventually
from test_collector_pitfalls import Data, Failures, Lifecycle
from torch import nn

from rl_collectors import Collector, RayBackend, RayService
from rl_envs import Transform


@pytest.fixture(scope="module")
def cluster(ray_environment):
    # A short folder of its own: it holds socket paths, and the address that ray.init() would look for.
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parent), *sys.path]))
        patch.setenv("RAY_enable_worker_prestart", "0")
        patch.delenv("RAY_ADDRESS", raising=False)
        import ray
        from ray._private import ray_constants
        from ray.cluster_utils import Cluster

        assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was confined to loopback."
        for address in (None, "local"):
            with pytest.raises(RuntimeError, match="none is started for you"):
                RayBackend(address)
        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
        try:
            nodes.add_node(num_cpus=2)
            handler = signal.getsignal(signal.SIGTERM)
            patch.setenv("RAY_ADDRESS", nodes.address)
            RayBackend()
            assert signal.getsignal(signal.SIGTERM) is handler
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.fixture(scope="module")
def place(cluster):
    return lambda size: {"workers": size, "backend": "ray"}


class TestRayData(Data):
    pass


class TestRayLifecycle(Lifecycle):
    runs = 3
    spare_descriptors = 4  # Ray's own connections come and go.


class TestRayFailures(Failures):
    exit_message = "Ray reports"
    restartable = ("hang",)  # The loss of a node is tested below.


class Encode(Transform):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def observe(self, data):
        return {**data, "level": self.encoder(data["level"])}


def test_workers_share_a_named_encoder_and_outlive_the_loss_of_a_node(cluster):
    import ray

    (node,) = cluster.worker_nodes
    head = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
        cluster.head_node.node_id, soft=False
    )
    encoder, policy = nn.Linear(1, 1, bias=False), Reporter()
    nn.init.ones_(encoder.weight)
    envs = [
        lambda: Counting((50,)).append(Encode(RayService("encoder"))),
        lambda: Counting((50,)).append(Encode(service)),
    ]
    with (
        RayService("encoder", encoder, scheduling_strategy=head) as service,
        Collector(envs, policy, 8, workers=2, backend="ray", services=[service], restarts=1) as collector,
    ):
        batches = [next(collector)]
        nn.init.constant_(encoder.weight, 2.0)
        policy.set(2)
        collector.update_weights()
        batches.append(next(collector))
        assert (batches[0]["next", "level"] == 100).all()
        assert (batches[1]["next", "level"][:, 1:] == 200).all()

        cluster.remove_node(node, allow_graceful=False)
        eventually(lambda: batches.append(next(collector)) or collector.restarts == 1, 200)
        batches.append(next(collector))
    rollout = torch.cat(batches, 1)
    assert_unbroken(batches)
    assert sorted(len(row.unique()) for row in rollout["pid"]) == [1, 2]
    assert torch.equal(rollout["is_init"][:, 1:], rollout["next", "done"][:, :-1])
    assert (batches[-1]["action"] == 2).all()
    eventually(lambda: "encoder" not in ray.util.list_named_actors())
    with pytest.raises(ValueError, match="No service is named 'encoder'"):
        RayService("encoder")
