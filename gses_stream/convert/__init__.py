"""From source files to shards: one module or folder for each source format."""
