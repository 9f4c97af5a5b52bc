"""A user's environment: torch and what torch needs, borrowed so that nothing large is fetched."""

import importlib.metadata
import os
import runpy
import shlex
import subprocess
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).resolve().parents[2]
LIST_PACKAGES = """
from importlib.metadata import distributions
for package in distributions(): print(f"{package.name}=={package.version}")
"""


@dataclass(frozen=True)
class Torch:
    name: str
    version: str
    packages: Path  # links to it and to its requirements
    pip: Path  # the pip that an environment with it begins with


def site_of(prefix):
    return Path(sysconfig.get_path("purelib", "posix_prefix", {"base": prefix}))


def link_packages(site, requirement, folder):
    """Links a package of `site` into `folder`, with all that it requires."""
    [package] = importlib.metadata.distributions(name=requirement.name, path=[str(site)])
    for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (folder / entry).exists():
            (folder / entry).symlink_to(site / entry)
    extras = requirement.extras or {""}
    for needed in map(Requirement, package.requires or []):
        if not needed.marker or any(needed.marker.evaluate({"extra": each}) for each in extras):
            link_packages(site, needed, folder)


def borrow_torch(name, lender, pip, folder):
    site = site_of(lender.resolve())
    link_packages(site, Requirement("torch"), folder)
    link_packages(site, Requirement("libucx-cu13"), folder)

    # Users install another NCCL than torch pins. A resolver that meets the pin would undo that.
    for record in folder.glob("nvidia_nccl_*.dist-info"):
        record.unlink()
        nccl = record.name.partition("-")[0]
        describe_package(folder, canonicalize_name(nccl), "2.999.0")

    return Torch(name, runpy.run_path(str(site / "torch/version.py"))["__version__"], folder, pip)


def describe_package(folder, name, version):
    record = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


class Environment:
    """An activated venv with caches of its own, outside the checkout."""

    def __init__(self, folder, torch, variables):
        self.folder = folder
        self.prefix = folder / "venv"
        self.site = site_of(self.prefix)
        venv.create(self.prefix, symlinks=True)
        self.variables = variables | {
            "PATH": f"{self.prefix / 'bin'}{os.pathsep}{variables['PATH']}",
            "VIRTUAL_ENV": str(self.prefix),
            "PIP_CACHE_DIR": str(folder / "pip-cache"),
            "UV_CACHE_DIR": str(folder / "uv-cache"),
        }
        (self.site / "pip.pth").write_text(f"{torch.pip}\n")
        self.switch_to(torch)

    def switch_to(self, torch):
        # Installers do not uninstall outside the venv, so the lender is safe from them.
        (self.site / "borrowed.pth").write_text(f"{torch.packages}\n")
        self.variables["SKBUILD_BUILD_DIR"] = f"build/{torch.name}"

    def run(self, command, *arguments, fails=False, cwd=None):
        """Returns what a shell command printed."""
        line = f"{command} {shlex.join(map(str, arguments))}"
        result = subprocess.run(
            line,
            shell=True,
            cwd=cwd or self.folder,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=3600,
        )
        assert (result.returncode != 0) == fails, f"{line}\n{result.stdout}"
        return result.stdout

    def packages(self):
        return set(self.run("python -c", LIST_PACKAGES).split())
