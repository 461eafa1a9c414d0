import subprocess


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_an_outside_project_links_an_installed_copy_and_brings_its_own_rule(root, tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    run("cmake", "--install", root / "build", "--prefix", prefix)
    source = root / "examples/custom_rule"
    settings = (f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_BUILD_TYPE=Release")
    run("cmake", "-S", source, "-B", build, *settings)
    run("cmake", "--build", build)
    assert float(run(build / "custom_rule", tmp_path).split()[-1]) < 0.01

    libraries = run("ldd", build / "custom_rule", prefix / "bin/swapline")
    assert not any(name in libraries for name in ("libcuda", "libmpi", "libpython"))
