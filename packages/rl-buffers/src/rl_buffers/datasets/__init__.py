"""Recorded episodes: read from published and plain formats, cached, and sampled like any buffer."""

from .dataset import Dataset, load, read
from .downloads import download
from .steps import DatasetError
from .writing import write

__all__ = ["Dataset", "DatasetError", "download", "load", "read", "write"]
