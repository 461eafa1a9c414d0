"""usage: python -m swapline.deepspeed (SCRIPT.py | -m MODULE | PROGRAM) [ARGUMENT ...]

Runs a script, a module or a program such as ds_io, deepspeed or torchrun with DeepSpeed's NVMe I/O
on Swapline, in every Python process that it starts.
"""

import os
import shutil
import sys
import sysconfig

from swapline.deepspeed._install import install_in_children


def command_for(target: str) -> list[str]:
    if target == "-m" or target.endswith(".py"):
        return [sys.executable, target]
    # This interpreter's programs come first: its environment need not be activated.
    program = shutil.which(target, path=sysconfig.get_path("scripts")) or shutil.which(target)
    if program is None:
        sys.exit(f"swapline.deepspeed: {target!r} is neither a .py script nor a program on PATH")
    return [program]


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        print(__doc__, end="")
        sys.exit(0 if sys.argv[1:] else 2)
    command = command_for(sys.argv[1]) + sys.argv[2:]
    install_in_children()
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
