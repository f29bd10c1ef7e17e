"""Learning from a dataset, off-policy evaluation and the bandits on a GPU."""

import pytest
import torch
from test_algorithm_features import weights
from test_offline_training import CASES, RICH, create
from test_offline_training import cache as cache

from rl_trainers import Trainer, train
from rl_trainers.offline import estimate, record

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("env_device", ["cpu", "cuda"])
@pytest.mark.parametrize(("algorithm", "options", "settings"), CASES)
def test_runs_train_resume_and_load_on_the_cpu(tmp_path, algorithm, options, settings, env_device):
    devices = {"device": "cuda", "env_device": env_device}
    first = weights(
        create(algorithm, tmp_path / "run", options, steps=8, **settings, **devices).run(quiet=True)
    )
    resumed = Trainer.load(tmp_path / "run", steps=24).run(quiet=True)
    assert all(parameter.is_cuda for parameter in resumed.algorithm.parameters())
    assert any(not torch.equal(value, first[name]) for name, value in weights(resumed).items())
    assert len(Trainer.load(tmp_path / "run", device="cpu").evaluate(3)) == 3


@pytest.mark.parametrize(
    ("algorithm", "options", "settings"), [case for case in CASES if case[0] in ("cql", "iql", "td3-bc")]
)
def test_graphs_change_no_result(tmp_path, algorithm, options, settings):
    runs = [
        create(algorithm, tmp_path / str(each), options, steps=12, device="cuda", compile=each, **settings)
        for each in (False, True)
    ]
    torch.testing.assert_close(*(weights(run.run(quiet=True)) for run in runs), atol=2e-4, rtol=1e-3)


def test_importance_sampling_of_the_recording_policy_gives_the_datas_own_return(tmp_path):
    run = create("bc", tmp_path / "run", RICH, steps=2, device="cuda", env_device="cuda").run(quiet=True).path
    record(run, tmp_path / "noisy.rlb", episodes=64, epsilon=0.5, noise_scale=0.5)
    found = estimate(run, tmp_path / "noisy.rlb", epsilon=0.5, noise_scale=0.5, steps=4, device="cuda")
    assert found["importance_sampling"] == pytest.approx(found["data"], abs=0.02)


@pytest.mark.parametrize("algorithm", ["neural-ucb", "neural-ts"])
@pytest.mark.cuda(real=True)
def test_bandits_learn(tmp_path, algorithm):
    trainer = train(algorithm, env="probe/Cue", steps=400, device="cuda", out=tmp_path, quiet=True)
    assert trainer.evaluate(16) == [1.0] * 16
