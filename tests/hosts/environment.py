"""An environment for one engine, which also sees this interpreter's packages."""

import site
import subprocess
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]


def create(home):
    """Returns its folder of packages."""
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    if not packages.exists():
        venv.create(home, symlinks=True)
    (packages / "project.pth").write_text("\n".join(site.getsitepackages()) + "\n")
    return packages


def pip(home, *arguments, check=True, **options):
    command = [home / "bin/python", "-m", "pip", *arguments]
    return subprocess.run(command, check=check, **options)


def install_forerun(home):
    """For its entry points, through which an engine finds the plug-in."""
    pip(home, "install", "--quiet", "--no-deps", "--no-build-isolation", f"--editable={ROOT}")
