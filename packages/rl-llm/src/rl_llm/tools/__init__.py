"""Tools that a model calls during an episode."""

from .browser import Browser
from .mcp import MCP
from .python import Python
from .toolbox import Tool, Toolbox, ToolError

__all__ = ["MCP", "Browser", "Python", "Tool", "ToolError", "Toolbox"]
