"""The decorators with which tests say where they run."""

import functools
import inspect

import pytest

from harness.hosts import LAYOUTS

WORLD_SIZES = (1, 2, 3, 4, 8)
OUR_PATHS = ("staged", "direct")
ALL_PATHS = (*OUR_PATHS, "stock")
# The least that is allowed, so that small tensors already take many rounds.
SMALL_STAGING = 64 * 1024
# Small CUDA calls go in packets, whatever their memory, and so would never be direct.
NO_PACKETS = {"FSDP_BACKEND_SMALL_CALL_SIZE": "0"}


def each(name, values, slow=()):
    """`pytest.mark.parametrize` for one argument, with ids that show the values.

    The values in `slow` only repeat a kind of case, so CI leaves them out.
    """
    repeats = [pytest.param(value, marks=pytest.mark.slow) for value in slow]
    return pytest.mark.parametrize(name, [*values, *repeats], ids=_label)


def _label(value):
    return getattr(value, "__name__", str(value)).replace("torch.", "").replace(" ", "")


def on_ranks(*sizes, slow=(), paths=None, options=None, fresh=False, seconds=90, **setup):
    """Runs the test's body on every rank, once for each world size and each of `paths`.

    CI leaves out the world sizes in `slow`.
    `options` are those of the group that the body gets. A test that is `fresh`, or that gives any
    field of `processes.Setup`, has processes of its own; all others share theirs.
    """
    worlds = [pytest.param(size, None, id=f"W{size}") for size in sizes]
    worlds += [pytest.param(size, None, id=f"W{size}", marks=pytest.mark.slow) for size in slow]
    return _in_worlds(worlds, paths, options, fresh, seconds, setup)


def on_hosts(*layouts, paths=None, options=None, fresh=False, seconds=90, **setup):
    """As `on_ranks`, on test hosts, once for each name from `hosts.LAYOUTS`."""
    worlds = [pytest.param(len(LAYOUTS[name]), LAYOUTS[name], id=name) for name in layouts]
    return _in_worlds(worlds, paths, options, fresh, seconds, setup)


def again_on_hosts(test, *layouts, path):
    """An `on_ranks` test's body as a test on hosts, on `path` if it has several."""
    settings = test.settings | {"paths": test.settings["paths"] and [path]}
    return on_hosts(*layouts, **settings)(inspect.unwrap(test))


def _in_worlds(worlds, paths, options, fresh, seconds, setup):
    def decorate(body):
        @functools.wraps(body)
        def test(launcher, world_size, hosts, path="staged", **arguments):
            __tracebackhide__ = True
            job = {"path": path, "options": options, "arguments": arguments, "seconds": seconds}
            env = NO_PACKETS if (path, launcher.device_type) == ("direct", "cuda") else {}
            if fresh or setup:
                own = setup | {"env": env | setup.get("env", {})}
                with launcher.fresh(world_size, hosts=hosts, **own) as ranks:
                    ranks.run(body, **job)
                    ranks.leave()
            else:
                launcher.shared(world_size, hosts, env).run(body, **job)

        test.settings = {"paths": paths, "options": options, "fresh": fresh, "seconds": seconds}
        test.settings |= setup
        names = ["launcher", "world_size", "hosts", *list(inspect.signature(body).parameters)[1:]]
        if paths:
            names.append("path")
            test = each("path", paths)(test)
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        return pytest.mark.parametrize(("world_size", "hosts"), worlds)(test)

    return decorate
