"""One reader for each kind of task source. Each yields numbered rows."""
