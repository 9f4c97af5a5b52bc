"""What the forward pass remembers of a tensor that recomputation must have too: a copy or a hash.

Call these under `unobserved()`.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch

_CHUNK_WORDS = 1 << 22  # bounds the hash's temporaries
_MULTIPLIER = 0x2545F4914F6CDD1D


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides our own operators from autograd and from every mode, an outer checkpoint's too."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """Each element once: a mask that is expanded over heads is far smaller than it looks."""
    strides = tensor.stride()
    sizes = [n if stride else min(n, 1) for n, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(sizes, strides)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return unexpanded(tensor).clone().expand(tensor.shape)


def hash_of(tensor: torch.Tensor) -> torch.Tensor:
    """64 bits, on the tensor's device, that depend on each of its bytes and on its position."""
    dense = unexpanded(tensor).contiguous()
    words = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
    if words.numel() % 4 == 0:
        words = (words.clone() if words.storage_offset() % 4 else words).view(torch.int32)
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for start in range(0, len(words), _CHUNK_WORDS):
        chunk = words[start : start + _CHUNK_WORDS]
        weights = torch.arange(start + 1, start + 1 + len(chunk), device=tensor.device)
        weights.mul_(_MULTIPLIER).bitwise_xor_(weights >> 32).mul_(_MULTIPLIER).bitwise_or_(1)
        total += weights.mul_(chunk).sum()
    return total


def require_equal(before: torch.Tensor, now: torch.Tensor, error: Callable[[], Exception]) -> None:
    """Compares two hashes. On a GPU it raises as backward ends, so the host can stay ahead."""
    if now.is_cuda and torch.cuda.is_current_stream_capturing():
        torch._assert_async(before == now, str(error()))
    elif now.is_cuda and torch._C._current_graph_task_id() != -1:
        equal = (before == now).to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream(now.device).record_event()

        def check() -> None:
            arrived.synchronize()
            if not equal:
                raise error()

        torch.autograd.Variable._execution_engine.queue_callback(check)
    elif before != now:
        raise error()
