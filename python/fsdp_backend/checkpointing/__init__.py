"""Activation checkpointing that keeps communication results and routing decisions."""

from torch._guards import detect_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_backend.checkpointing.compiled import tagging_contexts
from fsdp_backend.checkpointing.eager import replaying_contexts

__all__ = ["checkpoint_context"]


def checkpoint_context() -> tuple[TorchDispatchMode, TorchDispatchMode]:
    """A `context_fn` for `torch.utils.checkpoint.checkpoint(..., use_reentrant=False)`.

    Recomputation gets the forward pass's routing decisions and communication results back, so it
    routes the same way and repeats no all-to-all. The rest is recomputed, and that includes the
    all-gathers of parameters.
    """
    return replaying_contexts() if detect_fake_mode() is None else tagging_contexts()
