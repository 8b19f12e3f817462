"""Hub names, GGUF and safetensors files -> a model spec and lazily read, typed tensors."""

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint, TextConfig
from shoal.checkpoint.names import check_pairing
from shoal.checkpoint.opening import open_drafter, open_model

__all__ = [
    "Checkpoint",
    "DraftCheckpoint",
    "TextConfig",
    "check_pairing",
    "open_drafter",
    "open_model",
]
