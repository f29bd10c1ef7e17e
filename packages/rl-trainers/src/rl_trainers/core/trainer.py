"""`Trainer` and `train`: a run as its user sees it."""

import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from ..config import registry, settings
from ..config.base import Config
from ..config.schedules import Schedules
from ..data import saved_specs
from ..data.training_envs import TrainingEnvs
from ..errors import Interrupted, NotFinite, RunError, writing
from ..optim import distributed
from ..optim.precision import use_bfloat16
from ..runs.run_folder import RunFolder
from .algorithm import Algorithm
from .best import require_sound_criteria
from .callback import Callback
from .evaluation import summarize
from .fast_path import require_capturable
from .limits import networks_within_memory, one_line_errors, require_data_to_fit
from .loading import open_run, read_checkpoint
from .loop import Loop
from .progress import ProgressReport
from .randomness import Randomness
from .state import RunState
from .stopping import Signals
from .threads import limited_threads
from .warm_start import warm_start

# Added to the run's seed. No training run has such seeds, and they differ in the low 32 bits, which are
# all that torch's generator reads.
_SCORING = 2**32
_CHOOSING = 2**32 + 2**31 + 2**16


class Trainer:
    """One run, which can be trained, evaluated and resumed. Get it from `Trainer.create` or `Trainer.load`.

    `name` is the algorithm's name, `config` holds the settings, and `algorithm` has the networks.
    """

    def __init__(self, name: str, config: Config) -> None:
        self.name, self.config = name, config
        self._leading = distributed.rank() == 0
        self._created = False
        self._predictor: Any = None
        self._randomness = Randomness(config.seed, config.device)
        self._schedules = Schedules(name, config)
        with self._own_torch(), self._schedules.building() as built:
            self.algorithm: Algorithm = registry.find(name)(self._schedules.config)
            built.append(self.algorithm)
        if config.precision == "bfloat16":
            use_bfloat16(self.algorithm)
        if not self._leading:
            # All ranks start from the same weights, and then each has its own random numbers.
            self._randomness = Randomness(self.algorithm.data_seed, config.device)
        self._state = RunState(name, config, self.algorithm, self._randomness)
        self._tally, self._scoring_seed = self._state.tally, config.seed + _SCORING

    @classmethod
    def create(
        cls,
        algorithm: str | type[Algorithm],
        *,
        out: str | os.PathLike | None = None,
        config: str | os.PathLike | None = None,
        **overrides: Any,
    ) -> "Trainer":
        """A new run in the folder `out`. `overrides` beat the YAML file `config`, which beats the preset."""
        algorithm = registry.name_of(algorithm)
        config_type = registry.find(algorithm).Config
        resolved = settings.resolve(algorithm, config_type, Path(config) if config else None, overrides)
        require_sound_criteria(resolved)
        with networks_within_memory(resolved, training=True):
            trainer = cls(algorithm, resolved)
        require_data_to_fit(resolved, trainer.algorithm)
        if resolved.compile:
            require_capturable(algorithm, trainer.algorithm)
        warm_start(trainer)
        title = "-".join(filter(None, [algorithm, getattr(resolved, "env", None)])).replace("object:", "")
        text = settings.to_yaml(algorithm, resolved)
        path = RunFolder.create(Path(out) if out else None, title, text).path if trainer._leading else Path()
        trainer._state.folder, trainer._created = RunFolder(distributed.all_gather(path)[0]), True
        return trainer

    @classmethod
    def load(
        cls,
        run: str | os.PathLike,
        *,
        steps: int | None = None,
        device: str | None = None,
        checkpoint: int | str | None = None,
        no_code: bool = False,
        **objects: Any,
    ) -> "Trainer":
        """The run in the folder `run`, optionally with a new total, device or other settings.

        `checkpoint` is a saved step or "best", to evaluate or export. Training always goes on from the last.
        With `no_code`, a run that names any Python code is refused before that is imported.
        `objects` are new values of settings, and those that were Python objects, which no file holds.
        A setting that cannot change once a run has begun is refused.
        """
        changes = {
            key: value for key, value in {"steps": steps, "device": device}.items() if value is not None
        }
        opened = open_run(Path(run), changes | objects, no_code=no_code)
        saved = read_checkpoint(opened, checkpoint)
        with networks_within_memory(opened.config, training=False), saved_specs.specs_from(Path(run)):
            trainer = cls(opened.name, opened.config)
        trainer._state.folder, trainer._state.replaced = opened.folder, opened.replaced
        if saved:
            trainer._state.load(*saved)
        else:
            warm_start(trainer)
        if saved and checkpoint == "best" and "settings" not in saved[1]:
            # Format 1 chose its best on the episodes that now score.
            trainer._scoring_seed = opened.config.seed + _CHOOSING
        return trainer

    @property
    def _folder(self) -> RunFolder:
        return self._state.folder

    @property
    def path(self) -> Path:
        """The run folder."""
        return self._folder.path

    @property
    def steps(self) -> int:
        """The steps taken so far, in the unit of the setting `steps`."""
        return self._tally.steps

    @property
    def train_seconds(self) -> float:
        """Wall time of the loop, less evaluation and checkpoints."""
        return self._tally.seconds["train"]

    @property
    def mean_return(self) -> float | None:
        """Of the last 20 training episodes, exploration included."""
        return self._tally.mean_return

    @property
    def envs(self) -> TrainingEnvs:
        """For a callback: `call(name, ...)` calls a method of all training envs, and `set(name, value)` sets
        an attribute of them, in workers too."""
        if not isinstance(envs := getattr(self.algorithm, "_training_envs", None), TrainingEnvs):
            raise RunError(f"{self.name} acts in no env.")
        return envs

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """The action for one observation or a batch of them, and the next state, as in Stable-Baselines3.

        Args:
            observation: As the env gives it, after any wrappers and transforms. With several agents, a dict.
            state: With memory, what the last call returned. None starts an episode.
            episode_start: For each env, whether this is an episode's first step.
            deterministic: If false, the policy explores as it does in training.
            action_masks: True for each legal action.
        """
        self._predictor = self._predictor or registry.predictor_for(self.name, self.algorithm)
        return self._predictor(observation, state, episode_start, deterministic, action_masks)

    def policy(self) -> torch.nn.Module:
        """A snapshot of the learned policy, without exploration: TensorDict in, TensorDict out."""
        return self.algorithm.policy()

    def evaluate(self, episodes: int | None = None, *, seed: int | None = None) -> list[float]:
        """Returns of whole episodes played without exploration. Training is not affected.

        By default they are other episodes than those that chose the best checkpoint.
        """
        episodes = self.config.eval_episodes if episodes is None else episodes
        seed = self._scoring_seed if seed is None else seed
        with (
            one_line_errors(self.config),
            limited_threads(self.config.threads),
            Randomness(seed, self.config.device).active(),
        ):
            return self.algorithm.evaluate(episodes, seed)

    def stop(self) -> None:
        """Makes `run` save a checkpoint and return, once the present batch is done."""
        self._state.stopping = True

    def run(
        self, until: int | None = None, *, quiet: bool = False, callbacks: Iterable[Callback] = ()
    ) -> "Trainer":
        """Trains up to `until` steps, by default the config's, and saves a checkpoint."""
        total = self.config.steps if until is None else until
        require_sound_criteria(self.config)
        require_data_to_fit(self.config, self.algorithm)
        self._state.stopping = False
        with ExitStack() as stack:
            if self._leading:
                stack.enter_context(self._folder.locked())
                stack.enter_context(self._discarding_false_start())
            callbacks = [*registry.callbacks_for(self.config), *callbacks] if self._leading else []
            stack.enter_context(self._state.training())
            stack.enter_context(self._own_torch())
            signals = stack.enter_context(Signals())
            loop = Loop(self, self._state, self._schedules, callbacks, signals, self._evaluation)
            self.algorithm._fast_path = loop.fast_path
            stack.callback(setattr, self.algorithm, "_fast_path", None)
            opened = ExitStack()
            stack.callback(_close, opened, signals)
            with self._schedules.building() as built:
                if getattr(self.config, "workers", 0):
                    self._schedules.require_absent_from(self.algorithm.behaviour)
                source = self._state.resumed_source(opened)
                built += self.algorithm, source
            if self._leading:
                saved_specs.write_specs(self.path, self.algorithm)
            signals.defer()
            report = stack.enter_context(ProgressReport(self.steps, total, quiet=quiet or not self._leading))
            stack.callback(loop.tell, "on_end")
            loop.tell("on_start")
            loop.run(source, total, report)
            if self._leading or self.algorithm._sharded:
                with writing(self.path / "model"):
                    self.algorithm.publish(self.path)
        if signals.received:
            resume = f"rl resume {shlex.quote(str(self.path))}"
            message = f"Saved a checkpoint at step {self.steps:,}. To go on: {resume}"
            raise Interrupted(message, signals.received[0])
        return self

    def _evaluation(self) -> dict[str, float]:
        return summarize(self.evaluate(seed=self.config.seed + _CHOOSING))

    @contextmanager
    def _discarding_false_start(self) -> Iterator[None]:
        """A new run that cannot take its first step leaves its name free for the corrected command."""
        created, self._created = self._created, False
        try:
            yield
        except Exception as error:
            if created and not self.steps and not isinstance(error, NotFinite):
                self._folder.discard_if_untrained()
            raise

    @contextmanager
    def _own_torch(self) -> Iterator[None]:
        with one_line_errors(self.config), limited_threads(self.config.threads), self._randomness.active():
            yield


def _close(source: ExitStack, signals: Signals) -> None:
    with signals.breakable():
        source.close()


def train(
    algorithm: str | type[Algorithm],
    *,
    quiet: bool = False,
    callbacks: Iterable[Callback] = (),
    **arguments: Any,
) -> Trainer:
    """Trains `algorithm` in a new run folder, as `rl train` does. Returns the `Trainer`.

    Args:
        algorithm: A name from `rl list`, or a class of your own, also as `module:Class`.
        quiet: Hides the progress line.
        callbacks: Instances of `Callback`, to be called during training.
        **arguments: The algorithm's settings, and `out` and `config` as for `Trainer.create`. `env` may
            be an env, a vector env or a function that makes one, and `encoder` a class.
    """
    with distributed.process_group():
        return Trainer.create(algorithm, **arguments).run(quiet=quiet, callbacks=callbacks)
