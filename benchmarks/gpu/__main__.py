"""What one GPU can show of the CUDA executor's speed. `make bench-gpu` builds and runs it."""

import os
import sys

import device
import enqueue
import torch.multiprocessing as mp

from fsdp_backend._launch import Layout, launch

if __name__ == "__main__":
    # A process of its own, in which each rank's streams have hardware queues to themselves.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    threads = mp.get_context("spawn").Process(target=device.main)
    threads.start()
    threads.join()
    del os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]

    print("\nThe host's time to enqueue", flush=True)
    sys.exit(
        threads.exitcode
        or launch(enqueue.small_calls, Layout("cuda", 2, 2))
        or launch(enqueue.block_calls, Layout("cuda", 8, 8))
    )
