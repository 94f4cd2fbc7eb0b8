"""The loaders, and the forms of their batches."""

from gses_stream.errors import require

require("torch", "The loaders yield torch tensors")
