"""Hub names, GGUF and safetensors files -> a model spec and lazily read, typed tensors."""

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint, TextConfig
from shoal.checkpoint.opening import open_drafter, open_model

__all__ = ["Checkpoint", "DraftCheckpoint", "TextConfig", "open_drafter", "open_model"]
