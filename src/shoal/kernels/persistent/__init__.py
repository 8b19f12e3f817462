"""The persistent kernel: most of a layer in one launch, for a single row."""
