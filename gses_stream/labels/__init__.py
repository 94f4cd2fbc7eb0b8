"""Which labels a sample keeps, and a module for each kind of them, which reads, moves and collates it."""
