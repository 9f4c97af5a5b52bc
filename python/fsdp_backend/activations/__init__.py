"""Keeps tensors that are saved for backward out of the device's memory until they are needed."""

from fsdp_backend.activations.api import gather_activations, scatter_activations, shard_activations

__all__ = ["gather_activations", "scatter_activations", "shard_activations"]
