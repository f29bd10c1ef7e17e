"""Evolution of any algorithm's settings and networks, as an outer loop over ordinary runs."""

from ..networks.widths import Joined
from .member import Member
from .population import Population
from .sequential import resized

__all__ = ["Joined", "Member", "Population", "resized"]
