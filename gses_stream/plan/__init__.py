"""What each epoch holds, and in which order."""
