"""A build that cannot work stops before it compiles anything, and names the cause and the cure."""

import os
import shutil

import pytest

from environments import CHECKOUT, Torch

MOCK_TORCH = """
import types
__version__ = {version!r}
version = types.SimpleNamespace(cuda={cuda!r})
"""


@pytest.fixture
def user(new_environment, tools, tmp_path):
    """Has pip, and no torch."""
    return new_environment(Torch("none", "", tmp_path, pip=tools))


def mock_torch(user, version="2.11.0", cuda=None, distributed=True):
    """As much of torch as configuring reads."""
    root = user.site / "torch"
    (root / "utils").mkdir(parents=True)
    (root / "__init__.py").write_text(MOCK_TORCH.format(version=version, cuda=cuda))
    (root / "distributed.py").write_text(f"def is_available(): return {distributed}")
    (root / "utils/cpp_extension.py").write_text("def include_paths(): return []")


def mock_program(user, name, script):
    program = user.prefix / "bin" / name
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return program


def mock_ucx(folder, minor):
    headers = folder / "include/ucp/api"
    headers.mkdir(parents=True)
    (headers / "ucp.h").touch()
    (headers / "ucp_version.h").write_text(f"#define UCP_API_MINOR    {minor}\n")
    return folder


def unwrapped(output):
    return " ".join(output.split())


def configure(user, *defines, fails):
    user.variables["PATH"] = os.environ["PATH"]  # with our CMake
    python = f"-DPython_EXECUTABLE={user.prefix / 'bin/python'}"
    return unwrapped(
        user.run("cmake -B build -G Ninja -S", CHECKOUT, python, *defines, fails=fails)
    )


def test_no_torch(user, sdist):
    output = unwrapped(user.run("python -m pip install", sdist, fails=True))
    assert "has no torch. Install torch 2.11 or later first" in output


def test_an_old_torch(user, sdist):
    mock_torch(user, "2.9.1+cu128")
    output = unwrapped(user.run("python -m pip install", sdist, fails=True))
    assert "needs torch 2.11 or later, but 2.9.1+cu128 is installed" in output


def test_a_torch_that_does_not_import(user):
    (user.site / "torch.py").write_text("raise OSError('libcudnn.so.9 is missing')")
    assert "cannot import it: OSError: libcudnn.so.9 is missing" in configure(user, fails=True)


def test_a_torch_without_distributed(user):
    mock_torch(user, distributed=False)
    assert "needs torch.distributed" in configure(user, fails=True)


def test_a_compiler_without_the_library_of_cpp20(user):
    old = mock_program(user, "old-c++", f'exec {shutil.which("c++")} "$@" -std=c++17')
    user.variables["CXX"] = str(old)
    output = configure(user, fails=True)
    assert f"as in GCC 11 or later, but {old}" in output
    assert "export CXX=" in output


def use_nvcc(user, release):
    mock_torch(user, cuda="13.0")
    banner = f"echo Cuda compilation tools, release {release}, V{release}.1"
    user.variables["CUDACXX"] = nvcc = str(mock_program(user, "nvcc", banner))
    return nvcc


def test_an_nvcc_of_another_major_release_is_tried_after_a_warning(user):
    nvcc = use_nvcc(user, "12.9")
    output = configure(user, fails=True)  # as the mock compiles nothing
    assert f"torch is for CUDA 13.0, but {nvcc} is of CUDA 12.9. That is untested" in output
    assert "needs nvcc" not in output


def test_an_old_nvcc(user):
    nvcc = use_nvcc(user, "12.6")
    output = configure(user, fails=True)
    assert f"needs nvcc 12.8 or later, but {nvcc} is of CUDA 12.6." in output
    assert "export CMAKE_ARGS=-DFSDP_CUDA=OFF" in output
    configure(user, "-DFSDP_CUDA=OFF", fails=False)


@pytest.mark.parametrize("minor", [9, 10])
def test_old_ucx_headers_give_way_to_the_wheels(user, tmp_path, minor):
    mock_torch(user)
    system, wheel = mock_ucx(tmp_path / "system", minor), mock_ucx(user.site / "libucx", 22)
    alone = "-DCMAKE_IGNORE_PATH=/usr/include;/usr/local/include"
    output = configure(user, f"-DCMAKE_PREFIX_PATH={system}", alone, fails=False)
    assert f"UCX from {wheel if minor < 10 else system}/include" in output
    assert (f"passes over the headers of 1.{minor}" in output) == (minor < 10)
