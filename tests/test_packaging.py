"""Nibble as users install it: from a wheel or a git URL, away from the checkout."""

import ast
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import metadata

import pytest

from benchmarks.lib.live_server import Served, until
from benchmarks.lib.tiny import tiny_checkpoint
from tests import dockerfile
from tests.support import ROOT

FOLDERS = ["configs", "engine", "kernels", "server"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# Import names that are not the name of the dependency that brings them.
BROUGHT_BY = {
    "cuda": "torch",  # its CUDA builds, the only ones that can use it
    "opentelemetry": "opentelemetry_sdk",
    "pydantic_core": "pydantic",
    "starlette": "fastapi",
    "uvloop": "uvicorn",
    "yaml": "pyyaml",
    "zmq": "pyzmq",
}


def sources():
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file()]
    paths = [path.relative_to(ROOT) for path in paths if "__pycache__" not in path.parts]
    return [path for path in paths if not path.name.startswith(".")]


def imported(path):
    for node in ast.walk(ast.parse((ROOT / path).read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def names(requirements):
    return {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in requirements}


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_dependencies_are_what_the_code_imports():
    found = {name for path in sources() if path.suffix == ".py" for name in imported(path)}
    found = {BROUGHT_BY.get(name, name) for name in found - sys.stdlib_module_names - {"nibble"}}
    extras = PROJECT["project"]["optional-dependencies"]
    optional = names(line for extra in extras if extra != "dev" for line in extras[extra])
    required = names(PROJECT["project"]["dependencies"])
    assert found - required - optional - {"aiter"} == set()  # AITER is not on PyPI
    assert required - found == set()


@pytest.mark.slow
def test_transformers_imports_its_models_from_the_repositorys_root():
    assert not (ROOT / "kernels/__init__.py").exists()
    run(sys.executable, "-c", "from transformers import Qwen3MoeForCausalLM", cwd=ROOT)


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """What a Docker build is given, so that this shows it to be enough."""
    folder = tmp_path_factory.mktemp("source")
    for name in dockerfile.context():
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def wheel(copy, tmp_path_factory):
    """By way of the source archive, as `build` does unless it is told otherwise."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, copy, cwd=folder)
    (found,) = folder.glob("*.whl")
    return found


@pytest.fixture(scope="module")
def git_url(copy):
    shutil.copy(ROOT / ".gitignore", copy)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *arguments)
    return f"git+{copy.as_uri()}"


def install(folder, requirement):
    """A new environment that borrows this one's libraries, but not its editable Nibble."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return packages


@pytest.mark.slow
def test_the_wheel_holds_every_source_and_data_file_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {f"nibble/{path}" for path in sources()}
    assert list(PROJECT["project"]["scripts"]) == ["nibble"]  # only the images also have `vllm`


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_an_installed_nibble_serves_reports_its_health_and_stops(origin, request, tmp_path):
    packages = install(tmp_path / "env", request.getfixturevalue(origin))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["PATH"] = f"{tmp_path}/env/bin:{env['PATH']}"
    there = {"cwd": tmp_path, "env": env}
    where = run("python3", "-c", "import nibble.engine as e; print(e.__file__)", **there)
    assert where.startswith(str(packages))
    assert run("nibble", "--version", **there).strip() == metadata.version("nibble-serve")

    image, log = dockerfile.stages()["cpu"], tmp_path / "log"
    (tmp_path / "model").mkdir()
    entry_point = image.argv("ENTRYPOINT")
    if origin == "git_url":  # as production-stack's chart starts the image
        link = image.steps("/vllm")[0].command.rpartition("&&")[2]
        run("sh", "-c", link.replace("/usr/local/bin", f"{tmp_path}/env/bin"), **there)
        entry_point, env["PROMETHEUS_MULTIPROC_DIR"] = ["vllm", "serve"], str(tmp_path)
    command = [*entry_point, tiny_checkpoint(tmp_path / "model"), "--port", "0"]
    command += ["--host", "127.0.0.1", "--device", "cpu", "--quantization", "nvfp4"]
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, **there)
    try:

        def address():
            assert server.poll() is None, log.read_text()
            return re.search(r"Serving .* at http://127.0.0.1:(\d+)", log.read_text())

        served = Served(int(until(address, seconds=300)[1]))
        with served.http:
            answer = served.chat(max_tokens=4, ignore_eos=True)
            assert served.metric("generation_tokens_total") == 4
        assert answer.json()["usage"]["completion_tokens"] == 4
        run(*image.argv("HEALTHCHECK"), server.pid, **there)
        server.terminate()
        assert server.wait(60) == 0, log.read_text()
    finally:
        server.kill()
