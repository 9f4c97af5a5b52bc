"""A c10d backend for sharded training. Importing it registers the name "fsdp"."""

from fsdp_backend._functions import all_gather, empty, reduce_scatter, register, report
from fsdp_backend._process_group import ProcessGroupFSDP
from fsdp_backend._registration import register_backend
from fsdp_backend.activations import gather_activations, scatter_activations, shard_activations
from fsdp_backend.checkpointing import checkpoint_context
from fsdp_backend.fsdp2 import attach
from fsdp_backend.options import Options

__all__ = [
    "Options",
    "ProcessGroupFSDP",
    "all_gather",
    "attach",
    "checkpoint_context",
    "empty",
    "gather_activations",
    "reduce_scatter",
    "register",
    "report",
    "scatter_activations",
    "shard_activations",
]

register_backend()
