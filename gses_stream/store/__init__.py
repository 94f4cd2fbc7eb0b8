"""Writes and reads shards. shards/README.md specifies the format."""
