"""What the system's own tools say of the machine. The doctor adds the versions that torch loads."""

import os
import platform
import re
import subprocess
import textwrap
from collections import Counter

_GPU_FIELDS = "name,memory.total,driver_version,compute_mode,mig.mode.current"


def _ask(*command: str) -> str:
    """Empty if the tool is missing, fails or hangs."""
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return ""


def list_gpus() -> list[str]:
    return _ask("nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader").splitlines()


def count_visible(gpus: list[str]) -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(gpus) if visible is None else min(len(gpus), len(visible.split(",")))


def describe(gpus: list[str]) -> str:
    nvcc = re.search("release .*", _ask("nvcc", "--version"))
    steering = ("FSDP_BACKEND_", "NCCL_", "TORCH_NCCL_", "CUDA_VISIBLE", "CUDA_DEVICE", "VGPU_")
    facts = {
        "source": _ask("git", "describe", "--always", "--dirty").strip() or "not a git checkout",
        "system": f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores",
        "nvcc": nvcc[0] if nvcc else "not on the PATH",
        "GPUs": "; ".join(f"{count} x {gpu}" for gpu, count in Counter(gpus).items()) or "none",
        "variables": " ".join(f"{k}={v}" for k, v in os.environ.items() if k.startswith(steering)),
    }
    lines = [f"{name:<11}{value}" for name, value in facts.items() if value]
    # The matrix, without its terminal codes and its legend.
    topology = re.sub(r"\x1b\[\d*m", "", _ask("nvidia-smi", "topo", "-m")).partition("\n\n")[0]
    lines += [line.expandtabs(6) for line in topology.splitlines() if not line.startswith("NIC")]
    return "machine\n" + textwrap.indent("\n".join(lines), "  ")
