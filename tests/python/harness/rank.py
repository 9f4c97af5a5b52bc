"""What a test body knows: its place in a group, and the path that its calls should take."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist

import fsdp_backend as fb
from fsdp_backend._process_group import backend_of
from harness import data, reference


@dataclass
class Activity:
    """The change in `fb.report()` over a block, filled in when the block ends."""

    calls: Counter = field(default_factory=Counter)  # by (op, path)
    bytes: Counter = field(default_factory=Counter)  # by op
    fallbacks: Counter = field(default_factory=Counter)  # by (op, reason)
    copied_bytes: int = 0

    def add(self, report, sign):
        for op, paths in report["paths"].items():
            for path, counts in paths.items():
                self.calls[op, path] += sign * counts["calls"]
                self.bytes[op] += sign * counts["bytes"]
        for fallback in report["fallbacks"]:
            self.fallbacks[fallback["op"], fallback["reason"]] += sign * fallback["count"]
        self.copied_bytes += sign * report["memory"]["copied_bytes"]


@dataclass(frozen=True)
class Rank:
    process: object  # a `worker.Process`
    members: tuple  # the group's ranks in the default group
    device: torch.device
    group: dist.ProcessGroup | None = None
    path: str = "staged"

    @property
    def index(self):
        return self.members.index(self.process.index)

    @property
    def size(self):
        return len(self.members)

    @property
    def on_cuda(self):
        return self.device.type == "cuda"

    @property
    def adapter_gathers(self):
        """The path of the FSDP2 adapter's all-gathers. Only the host's parameters are symmetric."""
        return "staged" if self.on_cuda else "direct"

    @property
    def process_group(self):
        return self.group or dist.group.WORLD

    @property
    def stock_group(self):
        """The same ranks under the stock backend. Collective at its first use."""
        return self.process.cached_group("nccl" if self.on_cuda else "gloo")

    @property
    def nodes(self):
        """The indices of each test host's members, in the order of their lowest."""
        by_host = {}
        for index, member in enumerate(self.members):
            by_host.setdefault(self.process.layout[member], []).append(index)
        return list(by_host.values())

    @property
    def why_stock(self):
        """What the report must say of a group whose nodes do not suit two levels, or None."""
        sizes = {len(node) for node in self.nodes}
        if len(self.nodes) == 1 or (len(sizes) == 1 and sizes != {1}):
            return None
        shape = "one rank each" if sizes == {1} else "unequal sizes"
        return f"the group spans {len(self.nodes)} nodes of {shape}"

    def via(self, path, **options):
        """This rank on another path. Only "stock" is forced: the tensors decide the others."""
        if path == "stock":
            options["path"] = "stock"
        group = self.process.cached_group("fsdp", **options) if options else self.group
        return replace(self, group=group, path="stock" if self.why_stock else path)

    def on_host(self):
        return replace(self, device=torch.device("cpu"))

    def within(self, group, members=None):
        members = members or dist.get_process_group_ranks(group)
        return replace(self, group=group, members=tuple(members))

    def in_new_group(self, **options):
        return self.within(self.process.temporary_group(**options))

    def path_of(self, op):
        on_host = op in ("all_reduce", "all_to_all") and not self.on_cuda
        ours = on_host or op in ("reduce_scatter", "all_gather")
        if not ours or self.path == "stock" or self.why_stock:
            return "stock"
        if len(self.nodes) > 1:
            return "stock" if op == "all_to_all" else "network"
        return self.path

    def reduce(self, terms, *arguments, **keywords):
        """`reference.reduce`, in two levels where this rank's path has them."""
        if self.path_of("reduce_scatter") == "network":
            return reference.reduce_across(self.nodes, terms, *arguments, **keywords)
        return reference.reduce(terms, *arguments, **keywords)

    def everyones(self, shape, dtype=torch.float32, seed=0, summed_by="reduce_scatter"):
        """Each member's own random tensor, on the CPU."""
        # The stock backend may sum in any order, so it gets values for which all orders agree.
        exact = self.path_of(summed_by) == "stock"
        return [data.values(shape, dtype, (seed, member), exact) for member in self.members]

    def own(self, shape, dtype=torch.float32, seed=0):
        """A random tensor that no other rank has."""
        return data.values(shape, dtype, (seed, self.process.index))

    def common(self, shape, dtype=torch.float32, seed=0):
        """A random tensor that is the same on all members, and differs between groups."""
        return data.values(shape, dtype, (seed, self.members))

    def empty(self, shape, dtype=torch.float32):
        """Memory that leads to this rank's path."""
        if self.path == "direct":
            return fb.empty(shape, dtype=dtype, device=self.device, group=self.group)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def place(self, tensor):
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor)

    def memory(self):
        return fb.report(self.group)["memory"]

    @contextlib.contextmanager
    def record(self):
        activity = Activity()
        activity.add(fb.report(self.group), -1)
        yield activity
        activity.add(fb.report(self.group), +1)
        activity.calls, activity.fallbacks = +activity.calls, +activity.fallbacks

    def _fit_packets(self, activity, op):
        """Then they are staged in any memory. Tests of the direct path itself turn packets off."""
        limit = backend_of(self.group).options.small_call_size if self.on_cuda else 0
        return limit > 0 and activity.bytes[op] <= limit * activity.calls[op, "staged"]

    @contextlib.contextmanager
    def expect(self, *, path=None, **calls):
        """Asserts that the block makes exactly these calls, each on the right path.

        `path` replaces this rank's. "either" allows both of ours, for calls in which peers read
        nothing, or read a temporary copy. Make symmetric tensors before the block.
        """
        if self.on_cuda and (path or self.path) in ("direct", "either"):
            fb.register(group=self.group)  # on CUDA no call maps new pool memory by itself
        rank = replace(self, path=path) if path and self.path != "stock" else self
        expected = {(op, rank.path_of(op)): count for op, count in calls.items()}
        with self.record() as activity:
            yield activity
        seen = Counter()
        for (op, taken), count in activity.calls.items():
            either = path == "either" and taken in ("staged", "direct")
            if taken == "staged" and rank.path == "direct" and self._fit_packets(activity, op):
                taken = "direct"
            seen[op, "either" if either else taken] += count
        assert seen == Counter(expected), f"expected calls {expected}, reported {dict(seen)}"
        if self.why_stock and backend_of(self.group).options.path != "stock":
            for op in calls.keys() & {"reduce_scatter", "all_gather"}:
                reasons = [reason for name, reason in activity.fallbacks if name == op]
                assert any(self.why_stock in reason for reason in reasons), reasons
