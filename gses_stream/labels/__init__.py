"""The labels of a whole batch at once."""
