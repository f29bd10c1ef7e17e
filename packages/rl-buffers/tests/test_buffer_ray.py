import pytest
import torch
from buffer_data import assert_same, holding, seen, steps

from rl_buffers import EmptyError, Prioritized, RemoteBuffer, Slices

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def ray(ray_environment):
    import ray

    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100_000_000)
    yield ray
    ray.shutdown()


def test_an_actor_behaves_as_the_local_buffer(ray, tmp_path):
    options = {"sampler": Prioritized(), "unit": Slices(2), "seed": 0}
    remote, local = RemoteBuffer(100, **options), holding(steps(range(9)), **options)
    with pytest.raises(EmptyError):
        remote.sample(1)
    # The handle travels to a task, which writes.
    ids = ray.get(ray.remote(lambda buffer, data: buffer.extend(data)).remote(remote, steps(range(9))))
    assert (ids.tolist(), len(remote), remote.available) == (list(range(9)), 9, 8)
    with pytest.raises(ValueError, match="finite"):
        remote.update_priority([0], [-1.0])
    for buffer in (remote, local):
        buffer.update_priority(torch.arange(9), torch.arange(9.0, requires_grad=True))
        buffer.add(steps([9])[0], priority=3.0)
        buffer.policy_version = 4
    assert_same(remote.sample(6), local.sample(6))

    remote.save(tmp_path)
    remote.close()
    with RemoteBuffer.load(tmp_path) as resumed:
        assert_same(resumed.sample(6), local.sample(6))
        assert (resumed.policy_version, resumed.dropped_updates, seen(resumed.get([1]))) == (4, 0, {1})
    with pytest.raises(ray.exceptions.RayActorError):
        len(resumed)
