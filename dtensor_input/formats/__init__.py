"""Tables on files: a set of files, an index for each, and ranged reads."""
