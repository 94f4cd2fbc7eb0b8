"""Nodes for your own DALI pipeline. This package holds all the code that imports DALI."""

from gses_stream.errors import require

require("nvidia.dali", "Streaming needs NVIDIA DALI")

from gses_stream.dali.nodes import gses  # noqa: E402

__all__ = ["gses"]
