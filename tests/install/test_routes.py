"""Each way to install trtrnn, tried in a fresh environment outside the checkout.

`make check-wheel` runs the first test, and `make check-install` runs them all. They need a package
index.
"""

import json
import re
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from tests.native.machine_code import architectures
from tests.native.test_threads import SHARES_THREADS

ROOT = Path(__file__).parents[2]
EXTRAS = "[torch,onnxruntime,tensorrt-rtx]"
TORCH = re.search(r"^torch==.*", (ROOT / "requirements-build.txt").read_text(), re.MULTILINE)[0]
README_EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]

pytestmark = pytest.mark.install


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "env")

    def install(self, *requirements):
        python = self.folder / "env/bin/python"
        run(
            sys.executable,
            "-m",
            "pip",
            "--python",
            python,
            "install",
            "--no-compile",
            *requirements,
        )

    def run(self, program, *arguments):
        return run(self.folder / "env/bin" / program, *arguments, cwd=self.folder)

    def assert_serves(self):
        assert "Usage" in self.run("trtrnn", "run", "--help")
        for file in sorted((ROOT / "tests/stored").glob("v*/*.onnx")):
            assert json.loads(self.run("trtrnn", "verify", file, "--json"))["ok"]

    def assert_runs_the_readme_example(self):
        self.run("python", "-c", README_EXAMPLE)
        assert json.loads(self.run("trtrnn", "verify", "model.onnx", "--json"))["ok"]
        assert json.loads(self.run("trtrnn", "inspect", "model.engine", "--json"))["plugin_layers"]


@pytest.fixture
def fresh(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Build a wheel, reusing the objects that `make install` has compiled."""
    folder = tmp_path_factory.mktemp("wheel")
    options = ["--no-deps", "--no-build-isolation", "--config-settings", "build-dir=build/native"]
    run(sys.executable, "-m", "pip", "wheel", *options, "--wheel-dir", folder, ROOT)
    [file] = folder.iterdir()
    return file


def repaired(wheel, folder):
    """Return the wheel with a manylinux tag, which must take no library from this machine."""
    auditwheel = [sys.executable, "-m", "auditwheel"]
    report = " ".join(run(*auditwheel, "show", wheel).split())
    assert 'consistent with the following platform tag: "manylinux_' in report
    assert "libstdc++" not in report
    run(*auditwheel, "repair", "--wheel-dir", folder, wheel)
    [file] = folder.glob("*manylinux*.whl")
    before, after = (
        {name for name in zipfile.ZipFile(each).namelist() if ".so" in name}
        for each in (wheel, file)
    )
    assert after == before
    return file


def test_the_wheel_serves_without_torch_and_exports_with_it(fresh, wheel):
    wheel = repaired(wheel, fresh.folder)
    assert wheel.stat().st_size < 30e6
    assert "trtrnn/py.typed" in zipfile.ZipFile(wheel).namelist()
    fresh.install(f"{wheel}[onnxruntime]")
    [library] = fresh.folder.glob("env/lib/*/site-packages/trtrnn/native/libtrtrnn.so")
    assert architectures(library) == {"75", "80", "90", "100", "120"}
    assert not list(fresh.folder.glob("env/lib/*/site-packages/torch"))
    fresh.assert_serves()
    fresh.install(f"{wheel}{EXTRAS}", TORCH)
    fresh.assert_runs_the_readme_example()
    fresh.run("python", "-c", SHARES_THREADS)


def test_an_sdist(fresh):
    build = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", build, fresh.folder, cwd=ROOT)
    [sdist] = fresh.folder.glob("*.tar.gz")
    fresh.install(f"{sdist}{EXTRAS}", TORCH)
    fresh.assert_runs_the_readme_example()


def test_a_git_url_without_cuda(fresh, monkeypatch):
    monkeypatch.setenv("TRTRNN_NO_CUDA", "1")
    fresh.install(f"trtrnn{EXTRAS} @ git+file://localhost{ROOT}", TORCH)
    [library] = fresh.folder.glob("env/lib/*/site-packages/trtrnn/native/libtrtrnn.so")
    assert b".nv_fatbin" not in library.read_bytes()
    fresh.assert_runs_the_readme_example()


def lowest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in ("torch", "onnxruntime"))
    return [r.replace(">=", "==") for group in (project["dependencies"], *extras) for r in group]


@pytest.mark.parametrize("versions", [lowest_versions(), []], ids=["lowest", "newest"])
def test_the_ends_of_the_ranges_in_the_metadata(fresh, wheel, versions):
    fresh.install(f"{wheel}{EXTRAS}", *versions, "pytest")
    fresh.assert_runs_the_readme_example()
    fresh.assert_serves()
    (fresh.folder / "tests").symlink_to(ROOT / "tests")
    tests = [
        "nn/test_recurrent",
        "export/pytorch/test_layers",
        "export/pytorch/test_models",
        "export/pytorch/test_options",
        "export/graph/test_rewrite",
    ]
    # The newest torch has no TorchScript, which the `sru` package needs too.
    skipped = ["sru_packages", "torchscript"]
    if versions:
        # The oldest ONNX has no reference for the first test, and the oldest torch fails the
        # second.
        skipped += ["what_onnx_runtime_refuses", "packed_sequence_survives_compiling"]
    chosen = ["-m", "not gpu", "-k", f"not ({' or '.join(skipped)})"]
    chosen.append("tests/nn/test_sru.py::test_every_configuration_traces_whole")
    fresh.run("python", "-m", "pytest", *chosen, *(f"tests/{name}.py" for name in tests))


@pytest.mark.parametrize("extra", ["onnxruntime-gpu-cu12", "tensorrt-rtx-cu12"])
def test_an_extra_for_cuda_12_brings_nothing_of_cuda_13(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    options = ["--dry-run", "--ignore-installed", "--quiet", "--report", "-"]
    requirements = project["optional-dependencies"][extra]
    report = json.loads(run(sys.executable, "-m", "pip", "install", *options, *requirements))
    versions = {each["metadata"]["name"]: each["metadata"]["version"] for each in report["install"]}
    assert versions["cuda-bindings"].startswith("12.")
    libraries = [name for name in versions if name.startswith(("nvidia", "tensorrt"))]
    assert libraries
    assert all("cu12" in name for name in libraries)
