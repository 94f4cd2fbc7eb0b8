"""Models that are given by a path or a name. `loading` is the way in, and the other modules each know one kind."""
