"""The standard preprocessing of Atari games (Mnih et al., 2015; Machado et al., 2018)."""

from torch import Tensor

from ..columns import Columns
from ..transform import Inner, Transform
from .episodes import EndOfLife
from .history import FrameStack, MaxPool
from .images import Grayscale, Resize
from .maps import Sign
from .turns import NoopStart, Repeat


class EveryFrame(Transform):
    """Refuses an emulator that skips frames itself, as the `ALE/...-v5` ids do unless told otherwise."""

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        if not inner.memory:
            (registration,) = inner.env.call("spec", rows=[0])
            if registration is not None and registration.kwargs.get("frameskip", 1) != 1:
                raise ValueError("The Atari preset skips frames itself. Make the env with frameskip=1.")
            inner.remember("checked", rows, rows)
        return inner.reset(rows)


def atari(
    *,
    noops: int = 30,
    repeat: int = 4,
    size: int = 84,
    frames: int = 4,
    sign_rewards: bool = True,
    end_of_life: bool = False,
) -> list[Transform]:
    """Transforms that give uint8 `[frames, size, size]` from an ALE env made with `frameskip=1`.

    With `obs_type="grayscale"` the emulator does the conversion, which is faster.

    Args:
        noops: an episode starts with up to this many idle steps.
        repeat: frames for which each action is held.
        size: the width and height of a frame.
        frames: how many frames are stacked.
        sign_rewards: rewards become -1, 0 or 1 in training.
        end_of_life: a lost life ends the episode in training. It needs `info_keys=["lives"]`.
    """
    return [
        EveryFrame(),
        *([NoopStart(noops)] if noops else []),
        Grayscale(keep_channel=False),
        *([MaxPool(2), Repeat(repeat)] if repeat != 1 else []),
        Resize(size),
        *([EndOfLife()] if end_of_life else []),
        *([Sign()] if sign_rewards else []),
        FrameStack(frames),
    ]
