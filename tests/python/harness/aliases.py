"""Two mappings of one memory, which no check of arguments can tell from separate tensors."""

import ctypes
import mmap
import os

import torch

import fsdp_backend as fb


def mapped_twice(rank, count, dtype):
    nbytes = count * dtype.itemsize
    if rank.on_cuda:
        first = fb.empty(nbytes, dtype=torch.uint8, device=rank.device, group=rank.group)
        return first.view(dtype), _map_again(first).view(dtype)
    with os.fdopen(os.memfd_create("aliases"), "r+b") as file:
        file.truncate(nbytes)
        return [torch.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype=dtype) for _ in range(2)]


def _map_again(tensor):
    """The second mapping lasts until the process ends."""
    driver, word, ref = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64, ctypes.byref
    data, zero = word(tensor.data_ptr()), word(0)
    start, size, handle, address = word(), word(), word(), word()
    access = (ctypes.c_int * 3)(1, tensor.device.index, 3)  # this device reads and writes
    assert driver.cuMemGetAddressRange_v2(ref(start), ref(size), data) == 0
    assert driver.cuMemRetainAllocationHandle(ref(handle), start) == 0
    assert driver.cuMemAddressReserve(ref(address), size, zero, zero, zero) == 0
    assert driver.cuMemMap(address, size, zero, handle, zero) == 0
    assert driver.cuMemSetAccess(address, size, access, word(1)) == 0
    storage = torch._C._construct_storage_from_data_pointer(
        address.value + data.value - start.value, tensor.device, tensor.nbytes
    )
    return tensor.new_empty(0).set_(storage)
