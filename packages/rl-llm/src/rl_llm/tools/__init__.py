"""Tools that a model calls during an episode."""

from .toolbox import Tool, Toolbox, ToolError

__all__ = ["Tool", "ToolError", "Toolbox"]
