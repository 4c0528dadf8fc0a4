"""Sets Coppice up in .venv, once, and runs a command there: python3 bootstrap.py coppice run quickstart

Set COPPICE_VENV to use another folder. Needs nothing but Python.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = Path(os.environ.get("COPPICE_VENV", ROOT / ".venv")).resolve()
PROGRAMS = VENV / "bin"
CPU_TORCH = "torch==2.13.0+cpu"
# Where to look for it: wherever pip is set to look, then among PyTorch's own CPU builds.
CPU_TORCH_SOURCES = ([], ["--index-url", "https://download.pytorch.org/whl/cpu"])


def pip_install(*arguments: str, quiet: bool = False) -> bool:
    command = [PROGRAMS / "python", "-m", "pip", "install", "-q", "--disable-pip-version-check", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=quiet).returncode == 0


def set_up() -> None:
    installed, wanted = VENV / "installed.toml", (ROOT / "pyproject.toml").read_bytes()
    if installed.exists() and installed.read_bytes() == wanted:
        return
    print(f"Setting up {VENV}. This takes a few minutes, once.", file=sys.stderr)
    venv.create(VENV, with_pip=True, symlinks=True)
    # Only on Linux does the usual build of torch bring CUDA's libraries with it.
    wants_cpu_build = sys.platform == "linux" and not shutil.which("nvidia-smi")
    if wants_cpu_build and not any(pip_install(CPU_TORCH, *at, quiet=True) for at in CPU_TORCH_SOURCES):
        print("Found no CPU build of torch, so fetching the usual one, of several GB.", file=sys.stderr)
    if not pip_install("--editable", ".[dev]"):
        sys.exit("The installation failed: see pip's message above.")
    installed.write_bytes(wanted)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Coppice needs Python 3.11 or newer.")
    if os.name != "posix":
        sys.exit("Coppice needs Linux or macOS. On Windows, use WSL.")
    set_up()
    if command := sys.argv[1:]:
        os.environ["PATH"] = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
        if not shutil.which(command[0]):
            sys.exit(f"There is no command {command[0]}. Try: python3 bootstrap.py coppice --help")
        os.execvp(command[0], command)


if __name__ == "__main__":
    main()
