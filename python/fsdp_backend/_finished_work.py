"""What stands in for the `Work` of a call that is already complete."""

import torch


class FinishedWork:
    """Not a `dist.Work`, which torch.compile cannot make inside a graph."""

    def __init__(self, outputs: list[torch.Tensor]) -> None:
        self._outputs = outputs

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self._outputs)
        return future
