"""The settings that all multi-agent algorithms have."""

from pydantic.dataclasses import dataclass

from ...config.changes import Rescored
from ..agent import AgentConfig


@dataclass(frozen=True, kw_only=True)
class TeamConfig(AgentConfig):
    share_weights: bool = True
    """Whether the agents of a group, or all players, share their networks. Groups never do."""
    agent_ids: bool = True
    """Tell a shared network which agent it acts for, so that agents can take different roles."""
    team_reward: bool = False
    """Each agent learns from the sum of all agents' rewards instead of its own."""
    eval_side: Rescored[str | None] = None
    """Whose return evaluation reports: all agents' together (all), one group's or player's against random
    others (its name), or each side's in turn (each). By default all, or each if players take turns."""
