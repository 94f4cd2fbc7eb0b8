"""The `gses-stream` command."""
