"""Registers the name "fsdp" with torch.distributed."""

import torch.distributed as dist

from fsdp_backend._creation import create_backend
from fsdp_backend._name_checks import widen_name_checks


def register_backend() -> None:
    """Runs at import, and is also the entry point that later releases of torch call."""
    if "FSDP" in dist.Backend._plugins:
        return
    dist.Backend.register_backend(
        "fsdp", create_backend, extended_api=True, devices=["cpu", "cuda"]
    )
    widen_name_checks()
