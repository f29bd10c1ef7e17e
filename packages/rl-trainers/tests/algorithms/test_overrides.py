"""What a user overrides or replaces is what runs."""

import pytest
import torch
from test_algorithm_features import create, weights

from rl_trainers import Callback, Trainer


@pytest.mark.parametrize("reopened", [False, True])
def test_training_goes_on_from_edited_weights(reopened, tmp_path):
    trainer = create("a2c", tmp_path, eager=True).run(32, quiet=True)
    trainer = Trainer.load(tmp_path) if reopened else trainer
    layer = next(trainer.algorithm.actor_policy.parameters())
    layer.data.fill_(5.0)
    trainer.algorithm.largest_reward.fill_(1000.0)
    trainer.run(48, quiet=True)
    assert 0 < (layer - 5.0).abs().max() < 0.1
    assert trainer.algorithm.largest_reward == 1000.0


def test_what_a_failed_run_learned_after_its_checkpoint_is_not_taken_for_an_edit(tmp_path):
    class Fails(Callback):
        def on_update(self, trainer, batch, metrics):
            raise KeyError

    whole = create("a2c", tmp_path / "whole", eager=True).run(64, quiet=True)
    broken = create("a2c", tmp_path / "broken", eager=True).run(32, quiet=True)
    with pytest.raises(KeyError):
        broken.run(64, quiet=True, callbacks=[Fails()])
    torch.testing.assert_close(weights(broken.run(64, quiet=True)), weights(whole), atol=0, rtol=0)
