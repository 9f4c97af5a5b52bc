"""Where the two torches come from, how builds are launched, and what all tests share."""

import functools
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from environments import CHECKOUT, Environment, borrow_torch, link_packages, site_of


def pytest_addoption(parser):
    add = functools.partial(parser.addoption, type=Path)
    add("--dev", default=CHECKOUT / ".venv", help="a venv with the oldest supported torch")
    add("--newest", default=CHECKOUT / ".venv-newest", help="a venv with the newest torch")
    add("--launcher", help="a compiler cache, such as ccache")
    add("--fixed-path", default=CHECKOUT / "build/source", help="where it sees the source")


@pytest.fixture(scope="session")
def tools(tmp_path_factory):
    """The newest pip and uv."""
    folder = tmp_path_factory.mktemp("tools")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
    subprocess.run([*install, "pip", "uv"], check=True)
    return folder


@pytest.fixture(scope="session")
def torches(request, tools, tmp_path_factory):
    dev, newest = map(request.config.getoption, ("--dev", "--newest"))
    bundled_pip = tmp_path_factory.mktemp("pip")
    link_packages(site_of(dev.resolve()), Requirement("pip"), bundled_pip)
    return {
        "dev": borrow_torch("dev", dev, bundled_pip, tmp_path_factory.mktemp("dev")),
        "newest": borrow_torch("newest", newest, tools, tmp_path_factory.mktemp("newest")),
    }


@pytest.fixture(scope="session")
def new_environment(request, tools, tmp_path_factory):
    # A user has the system's CMake, if any, and not that of our venv.
    path = [folder for folder in os.get_exec_path() if Path(folder) != Path(sys.executable).parent]
    variables = os.environ | {"PATH": os.pathsep.join([str(tools / "bin"), *path])}
    variables.pop("PYTHONPATH", None)
    if launcher := request.config.getoption("--launcher"):
        fixed = request.config.getoption("--fixed-path").resolve()
        fixed.mkdir(parents=True, exist_ok=True)
        chain = f"{Path(__file__).with_name('at_fixed_path.sh')};{fixed};{launcher}"
        defines = [f"-DCMAKE_{language}_COMPILER_LAUNCHER={chain}" for language in ("CXX", "CUDA")]
        variables["CMAKE_ARGS"] = f"{variables.get('CMAKE_ARGS', '')} {shlex.join(defines)}"
        # Without this, ccache passes over all that uses a precompiled header.
        variables.setdefault(
            "CCACHE_SLOPPINESS", "pch_defines,time_macros,include_file_mtime,include_file_ctime"
        )
        variables.setdefault("CCACHE_DEPEND", "1")
        # It evicts from each sixteenth by itself, and two such headers of 450 MB may share one.
        variables.setdefault("CCACHE_MAXSIZE", "30G")
    return lambda torch: Environment(tmp_path_factory.mktemp("user"), torch, variables)


@pytest.fixture(scope="session")
def sdist(new_environment, torches):
    packager = new_environment(torches["dev"])
    packager.run("uv build --sdist --python venv/bin/python --out-dir dist", CHECKOUT)
    [archive] = packager.folder.glob("dist/*.tar.gz")
    return archive


@pytest.fixture(scope="session")
def wheel_for(new_environment, sdist):
    @functools.cache
    def build(torch):
        packager = new_environment(torch)
        packager.run("python -m pip wheel --wheel-dir dist", sdist)
        [archive] = packager.folder.glob("dist/*.whl")
        return archive

    return build


@pytest.fixture(scope="session")
def git_url():
    """With the name and a commit, since only then does pip reuse a cached wheel."""
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=CHECKOUT, text=True)
    return f"git+{CHECKOUT.as_uri()}@{commit.strip()}#egg=fsdp-backend"


@pytest.fixture
def source_folder(sdist, tmp_path):
    subprocess.run(["tar", "-xf", sdist, "-C", tmp_path], check=True)
    return tmp_path / sdist.name.removesuffix(".tar.gz")
