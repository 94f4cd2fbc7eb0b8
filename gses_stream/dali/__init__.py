"""Nodes for your own DALI pipeline. This package holds all the code that imports DALI."""

from gses_stream.errors import require

require("nvidia.dali", "Streaming needs NVIDIA DALI")

from gses_stream.dali.nodes import copy_blend, gses  # noqa: E402

__all__ = ["copy_blend", "gses"]
