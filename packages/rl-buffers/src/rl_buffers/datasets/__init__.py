"""Recorded episodes: read from published and plain formats, cached, and sampled like any buffer."""

from .dataset import Dataset, declared_spaces, load, read
from .downloads import download
from .steps import DatasetError
from .writing import write

__all__ = ["Dataset", "DatasetError", "declared_spaces", "download", "load", "read", "write"]
