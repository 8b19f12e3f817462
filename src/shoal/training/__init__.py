"""Training a DFlash drafter on answers that its target writes."""
