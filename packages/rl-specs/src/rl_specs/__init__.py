"""What a tensor may contain: specs for observations and actions."""

from .composite import Composite
from .discrete import Binary, Categorical, MultiCategorical, OneHot
from .gymnasium import from_gymnasium, to_gymnasium
from .inference import infer
from .numeric import Bounded, Unbounded
from .objects import Choice, NonTensor
from .serialization import from_json, to_json
from .spec import Spec
from .stacking import Stacked, stack
from .text import Text

__all__ = [
    "Binary",
    "Bounded",
    "Categorical",
    "Choice",
    "Composite",
    "MultiCategorical",
    "NonTensor",
    "OneHot",
    "Spec",
    "Stacked",
    "Text",
    "Unbounded",
    "from_gymnasium",
    "from_json",
    "infer",
    "stack",
    "to_gymnasium",
    "to_json",
]
