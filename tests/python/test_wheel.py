import re
import subprocess
import sys
from pathlib import Path

import torch


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_carries_its_libraries_and_runs_the_readme(root, tmp_path_factory):
    work = tmp_path_factory.mktemp("wheel")
    pip = (sys.executable, "-m", "pip")
    cache = f"--config-settings=build-dir={root / 'build-wheel'}"
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", cache, "--wheel-dir", work, root)
    run(sys.executable, "-m", "venv", "--without-pip", work / "venv")
    python = work / "venv/bin/python"
    run(*pip, "--python", python, "install", *work.glob("swapline-*.whl"))

    (package,) = work.glob("venv/lib/*/site-packages/swapline")
    assert (package / "_core.pyi").exists()
    assert (package / "deepspeed/_startup/sitecustomize.py").exists()
    libraries = re.findall(r"(lib\S+?)\.so\S* => (\S+)", run("ldd", *package.glob("_core*.so")))
    foreign = {name for name, path in libraries if not path.startswith(str(package))}
    assert foreign <= {"libc", "libm", "libstdc++", "libgcc_s", "libdl", "librt", "libpthread"}
    # Python or torch may bring a C++ runtime that is older than the compiler's.
    assert "GLIBCXX" not in run("readelf", "--version-info", *package.glob("_core*.so"))

    # torch is lent to the new environment rather than downloaded again.
    (package.parent / "torch.pth").write_text(str(Path(torch.__file__).parent.parent))
    example = re.search(r"```python\n(.*?)```", (root / "README.md").read_text(), re.DOTALL)
    assert example
    first = run(python, "-c", example[1], cwd=work).split()
    assert float(first[-1]) < float(first[1])
    assert run(python, "-c", example[1], cwd=work) == ""
