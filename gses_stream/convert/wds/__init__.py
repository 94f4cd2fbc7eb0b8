"""Other tools' WebDataset tars."""
