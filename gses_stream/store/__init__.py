"""Writes and reads shards. docs/reference/shards.md specifies the format."""
