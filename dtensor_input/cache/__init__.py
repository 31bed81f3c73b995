"""Work on data that is done once and kept on disk: indexes, unpacked copies and plans."""
