"""Loads the extension, once it is known to have been built for this torch."""

import importlib.util
import os

import torch

from fsdp_backend._build import TORCH_VERSION

if torch.__version__ != TORCH_VERSION:
    raise ImportError(
        f"fsdp-backend was built for torch {TORCH_VERSION}, but torch {torch.__version__} is "
        "installed. Build it again from its source folder: pip install --no-build-isolation "
        "--no-deps --force-reinstall --no-cache-dir ."
    )

from fsdp_backend import _C as native

_ucx_wheel = importlib.util.find_spec("libucx")
if _ucx_wheel is not None and _ucx_wheel.origin is not None:
    native.set_ucx_directory(os.path.join(os.path.dirname(_ucx_wheel.origin), "lib"))

__all__ = ["native"]
