"""Gather the wheels that `python -m bench.gpu` needs on a Linux machine with no network.

That machine brings torch, triton, transformers and peft, and what they depend on. Copy FOLDER there
with the checkout, and start each command through it:

  sh FOLDER/run python3 -m bench.gpu
"""

import argparse
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from bench import ROOT

# These come with torch and transformers there, in versions that suit them.
_PRESENT = "huggingface_hub jinja2 numpy pyyaml regex safetensors tokenizers torch tqdm triton"
_TESTING = ("pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist")

_RUN = """\
#!/bin/sh
# Runs a command with these wheels on its path. They are unpacked once, outside the environment.
set -eu
wheels=$(cd "$(dirname "$0")" && pwd)
site=$wheels/site
if [ ! -d "$site" ]; then
    "${PYTHON:-python3}" -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir \\
        --disable-pip-version-check --upgrade --target "$site.new" "$wheels"/*.whl
    mv "$site.new" "$site"
fi
export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}"
exec "$@"
"""


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = (re.split(r"[^-\w.]", each)[0] for each in project["dependencies"])
    present = {*_PRESENT.split(), "transformers"}
    return [*(name for name in names if name not in present), *_TESTING]


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m bench.gpu.wheels",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("folder", nargs="?", default=".whl", type=Path, metavar="FOLDER", help="default: .whl")
    add("--python-version", default="3.12", help="that machine's (default: 3.12)")
    add("--arch", default="x86_64", choices=["x86_64", "aarch64"], help="default: x86_64")
    args = parser.parse_args()
    if args.folder.is_file() or any(args.folder.glob("*")):  # two versions would not install
        parser.error(f"{args.folder} is not an empty folder. Remove it, or name another")

    # pip takes a tag to mean that version of glibc alone.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 35))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--platform={tag}_{args.arch}" for tag in tags]
    command += [f"--python-version={args.python_version}", f"--dest={args.folder}"]
    command += [f"--constraint={ROOT / 'constraints.txt'}", *requirements()]
    if status := subprocess.run(command, check=False).returncode:
        return status
    (args.folder / "run").write_text(_RUN)
    sizes = [wheel.stat().st_size for wheel in args.folder.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB. There: sh {args.folder}/run COMMAND")
    return 0


if __name__ == "__main__":
    sys.exit(main())
