"""A real Ray cluster of two nodes on loopback. Rows that start actors of their own are marked heavy."""

import signal

import pytest
import torch
from collector_parts import Counting, Reporter, assert_unbroken, eventually
from test_collector_pitfalls import Data, Failures, Lifecycle, Orphans
from torch import nn

from rl_collectors import Collector, RayBackend, RayService
from rl_envs.transforms import Map


@pytest.fixture(scope="module")
def cluster(ray_environment):
    with pytest.MonkeyPatch.context() as patch:
        import ray
        from ray._private import ray_constants
        from ray.cluster_utils import Cluster

        assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was confined to loopback."
        for address in (None, "local"):
            with pytest.raises(RuntimeError, match="none is started for you"):
                RayBackend(address)
        head = {"num_cpus": 2, "include_dashboard": False, "no_monitor": True, "include_log_monitor": False}
        nodes = Cluster(initialize_head=True, head_node_args=head)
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


@pytest.fixture(params=[("hang", "exit"), ("exit", "hang")], ids="-".join)
def faults(request):
    return request.param


class TestRayData(Data):
    pass


@pytest.mark.heavy
class TestRayLifecycle(Lifecycle):
    runs = 2
    spare_descriptors = 4  # Ray's own connections come and go.


@pytest.mark.heavy
class TestRayFailures(Failures):
    exit_message = "Ray reports"


@pytest.mark.heavy
class TestRayOrphans(Orphans):
    backend = "ray"


def test_workers_share_a_named_encoder_and_outlive_the_loss_of_a_node(cluster):
    import ray

    (node,) = cluster.worker_nodes
    eventually(lambda: ray.available_resources().get("CPU") == 4)  # Then each node gets one worker.
    encoder, policy = nn.Linear(1, 1, bias=False), Reporter()
    nn.init.ones_(encoder.weight)
    envs = [
        lambda: Counting((10**6,)).append(Map(RayService("encoder"), "level")),
        lambda: Counting((10**6,)).append(Map(service, "level")),
    ]
    with (
        RayService("encoder", encoder) as service,
        Collector(
            envs, policy, 8, workers=2, backend=RayBackend(), services=[service], restarts=1
        ) as collector,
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
    assert rollout["next", "truncated"].sum() == 1
    assert (batches[-1]["action"] == 2).all()
    assert (batches[-1]["next", "level"] == 200).all()
    eventually(lambda: "encoder" not in ray.util.list_named_actors())
    with pytest.raises(ValueError, match="No service is named 'encoder'"):
        RayService("encoder")
