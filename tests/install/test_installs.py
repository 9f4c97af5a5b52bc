"""Each way to install works beside the user's torch, and a build for another torch is mended."""

import functools

import pytest

IMPORT = "python -c 'import fsdp_backend'"
ONE_CALL = """
import torch, torch.distributed as dist, fsdp_backend as fb
dist.init_process_group("fsdp", store=dist.HashStore(), rank=0, world_size=1)
output = torch.empty(2)
fb.reduce_scatter(output, torch.tensor([1.0, 2.0]), scale=3.0)
assert output.tolist() == [3.0, 6.0] and not fb.report()["fallbacks"]
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def installed(new_environment, sdist, wheel_for, git_url):
    """An environment after a plain `pip install`, and its packages before. Tests only read it."""

    @functools.cache
    def install(route, torch):
        user = new_environment(torch)
        before = user.packages()
        source = wheel_for(torch) if route == "wheel" else {"sdist": sdist, "git": git_url}[route]
        user.run("python -m pip install", source)
        return user, before

    return install


def refusal(user, built_for, running):
    """Returns the command that the refused import names."""
    output = user.run(IMPORT, fails=True)
    expected = f"built for torch {built_for.version}, but torch {running.version} is installed"
    assert expected in output
    assert "undefined symbol" not in output
    return output.splitlines()[-1]


def check_mends(user, command, cwd=None):
    before = user.packages()
    user.run(command, cwd=cwd)
    assert user.packages() == before
    user.run("python -c", ONE_CALL)


@pytest.mark.parametrize("route", ["sdist", "wheel", "git"])
@pytest.mark.parametrize("torch", ["dev", "newest"])
def test_an_install_adds_only_this_package_and_runs_the_demo(installed, torches, route, torch):
    user, before = installed(route, torches[torch])
    assert any(package.startswith("nvidia-nccl") for package in before)
    assert [package.partition("==")[0] for package in user.packages() ^ before] == ["fsdp-backend"]
    demo = user.run("python -m fsdp_backend.demo --steps 10")
    assert "OK: the loss fell" in demo
    assert "fallback of" not in demo


@pytest.mark.parametrize(("earlier", "later"), [("dev", "newest"), ("newest", "dev")])
def test_the_command_after_a_change_of_torch_gets_past_pips_cache(
    installed, new_environment, torches, git_url, earlier, later
):
    first, _ = installed("git", torches[earlier])
    user = new_environment(torches[earlier])
    user.variables["PIP_CACHE_DIR"] = first.variables["PIP_CACHE_DIR"]
    user.switch_to(torches[later])
    assert "Using cached fsdp_backend" in user.run("python -m pip install", git_url)
    check_mends(user, refusal(user, torches[earlier], torches[later]))


def test_a_wheel_for_a_newer_torch_is_mended_in_the_source_folder(
    new_environment, torches, wheel_for, source_folder
):
    user = new_environment(torches["dev"])
    user.run("python -m pip install", wheel_for(torches["newest"]))
    check_mends(user, refusal(user, torches["newest"], torches["dev"]), cwd=source_folder)


def test_another_build_of_the_same_version_is_refused_with_the_command(
    new_environment, torches, wheel_for
):
    user = new_environment(torches["dev"])
    user.run("python -m pip install --no-compile", wheel_for(torches["newest"]))
    (user.site / "fsdp_backend/_build.py").write_text(f"TORCH_VERSION = {torches['dev'].version!r}")
    *_, cause, command = user.run(IMPORT, fails=True).splitlines()
    assert f"for another build of torch {torches['dev'].version}" in cause
    assert "pip install --force-reinstall --no-cache-dir" in command


def test_uv_is_told_the_commands_that_install_and_that_mend(new_environment, torches, sdist):
    user = new_environment(torches["newest"])
    output = user.run("uv pip install", sdist, fails=True)
    tools, install = (line.strip() for line in output.splitlines() if "  uv pip install" in line)
    user.run(tools)
    user.run(install.removesuffix("."), sdist)
    user.run("python -c", ONE_CALL)

    user.switch_to(torches["dev"])
    check_mends(user, refusal(user, torches["newest"], torches["dev"]))
