"""One launch for most of a layer, for a single row."""
