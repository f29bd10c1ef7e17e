"""Tools that a model calls during an episode."""

from .browser import Browser
from .mcp import MCP
from .python import Python
from .toolbox import Session, Tool, Toolbox, ToolError, ToolSource

__all__ = ["MCP", "Browser", "Python", "Session", "Tool", "ToolError", "ToolSource", "Toolbox"]
