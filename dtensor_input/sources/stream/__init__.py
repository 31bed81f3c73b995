"""StreamDataset and its source."""
