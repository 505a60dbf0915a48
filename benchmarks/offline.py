"""Gathers into `.peers/` what `make gpu-check` needs on a machine that has no network.

That is wheels of the small packages that a PyTorch image tends to lack, and the peers' kernels.
"""

import argparse
import shutil
import subprocess
import sys

from benchmarks.gpu_check import CARRIED, WHEELS
from benchmarks.verify import peer_files


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.offline", description=__doc__)
    parser.add_argument("--python-version", help="of the GPU machine, as 3.12, if it differs")
    version = parser.parse_args().python_version
    shutil.rmtree(WHEELS, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    pip += ["--python-version", version] if version else []
    subprocess.run([*pip, "--dest", WHEELS, *CARRIED], check=True)
    peer_files.fetch(version)
    for folder in (WHEELS, peer_files.ARCHIVES):
        megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
        print(f"Carry {folder.relative_to(folder.parents[1])} ({megabytes:.0f} MB)")


if __name__ == "__main__":
    main()
