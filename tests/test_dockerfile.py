"""What each target of the Dockerfile would hold. No image is built."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import pytest

from tests import dockerfile
from tests.support import ROOT

STAGES = dockerfile.stages()
PROFILES = json.loads((ROOT / "configs/gpus.json").read_text())
TARGETS = list(PROFILES["images"])
ROCM = ["gfx942", "gfx950"]
SWITCH = "AITER_MXFP4_MOE_SF"


def triton_of(target):
    """The last version that a step names, or else the pin that every install is held to."""
    texts = [(ROOT / "constraints.txt").read_text()] + [s.command for s in STAGES[target].runs]
    return re.findall(r"triton==([\d.]+)", "\n".join(texts))[-1]


def test_a_build_without_a_target_gives_the_cuda_image():
    assert list(STAGES)[-1] == "cuda"


@pytest.mark.parametrize("target", TARGETS)
def test_every_image_serves_on_all_interfaces_with_a_health_check(target):
    stage = STAGES[target]
    assert stage.steps("/opt/nibble")
    assert stage.argv("ENTRYPOINT") == ["nibble", "serve"]
    assert stage.env["NIBBLE_HOST"] == "0.0.0.0"
    assert stage.argv("HEALTHCHECK")[-1] == "nibble.server.cli.healthcheck"
    for setting in ("HEALTHCHECK", "EXPOSE", "VOLUME"):
        assert stage.settings[setting] == STAGES["cuda"].settings[setting]


@pytest.mark.parametrize("target", TARGETS)
def test_every_cache_is_in_the_volume(target):
    stage = STAGES[target]
    for name in ("XDG_CACHE_HOME", "HF_HOME", "TRITON_CACHE_DIR"):
        assert f"{stage.env[name]}/".startswith(f"{stage.settings['VOLUME']}/"), name


@pytest.mark.parametrize("target", TARGETS)
def test_triton_finds_a_compiler_and_pythons_headers(target):
    (step,) = STAGES[target].steps("apt-get install")
    headers = [] if target == "gfx950" else ["python3-dev"]  # its base has a Python of its own
    assert {"gcc", "libc6-dev", *headers} <= set(step.command.split())


@pytest.mark.parametrize("target", TARGETS)
def test_every_image_holds_bytecode_and_answers_to_vllm(target):
    stage = STAGES[target]
    assert all("--compile" in step.command for step in stage.steps("pip install"))
    assert bool(stage.steps("compileall")) == (target in ROCM)  # for the base's own packages
    assert stage.steps("/usr/local/bin/vllm")


@pytest.mark.parametrize("target", TARGETS)
def test_every_image_carries_the_triton_that_its_profile_says(target):
    assert triton_of(target) == PROFILES["images"][target]["triton"]


@pytest.mark.parametrize("target", TARGETS)
def test_no_install_can_replace_torch_or_triton_unasked(target):
    for step in STAGES[target].runs:
        for install in re.findall(r"pip install[^&]*", step.command):
            assert "/opt/constraints.txt" in install or "--no-deps" in install, install


@pytest.mark.parametrize("target", ["cuda", "thor", "spark"])
def test_nvidias_runtime_is_asked_for_the_driver(target):
    env = STAGES[target].env
    assert env["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert "compute" in env["NVIDIA_DRIVER_CAPABILITIES"].split(",")


@pytest.mark.parametrize("target", ROCM)
def test_rocm_images_pin_the_bases_own_torch_which_is_new_enough(target):
    stage = STAGES[target]
    release = re.match(r"rocm/.*_pytorch_(?:release_)?(\d+)\.(\d+)\.\d+", stage.image)
    assert (int(release[1]), int(release[2])) >= (2, 11)
    first_use = stage.steps("/opt/constraints.txt")[0]
    assert "pip list" in first_use.command
    assert "> /opt/constraints.txt" in first_use.command
    assert stage.env["HSA_NO_SCRATCH_RECLAIM"] == "1"


def test_gfx950_takes_aiter_from_its_base_and_hides_none_of_its_kernels():
    stage = STAGES["gfx950"]
    assert not any("aiter" in step.command.lower() for step in stage.steps("pip install"))
    assert not {"AITER_JIT_DIR", "FLYDSL_RUNTIME_CACHE_DIR"} & stage.env.keys()
    assert stage.env[SWITCH] == "1"


@pytest.mark.parametrize(
    ("triton", "aiter", "accepted"),
    [
        ("3.8.0+git4cff872c.rocm10.0.0", PROFILES["images"]["gfx950"]["aiter"], True),
        ("3.7.1", PROFILES["images"]["gfx950"]["aiter"], False),
        ("3.8.0", "0.1.13", False),
    ],
)
def test_gfx950_refuses_a_base_with_other_versions(tmp_path, triton, aiter, accepted):
    """The step runs against a stand-in for pip, which lists these versions."""
    pins = ["torch==2.12.0+rocm10.0.0", f"triton=={triton}", f"amd-aiter=={aiter}"]
    (step,) = STAGES["gfx950"].steps("pip list")
    script = f"pip() {{ printf '%s\\n' torchvision==0.27 {' '.join(pins)}; }}; {step.command}"
    result = subprocess.run(["sh", "-c", script.replace("/opt/", "")], cwd=tmp_path)
    assert (result.returncode == 0) == accepted
    assert (tmp_path / "constraints.txt").read_text().split() == pins


@pytest.mark.parametrize("target", [target for target in TARGETS if target != "gfx950"])
def test_no_other_image_has_aiter_or_its_switch(target):
    assert "aiter" not in repr(STAGES[target]).lower()
    assert "aiter" not in PROFILES["images"][target]


@pytest.mark.parametrize("target", TARGETS)
def test_the_manual_runs_every_image_and_names_its_cards(target):
    manual = (ROOT / "docs/containers.md").read_text()
    assert re.search(rf"^docker run .* nibble:{target} ", manual.replace("\\\n", ""), re.MULTILINE)
    row = next(line for line in manual.splitlines() if line.startswith(f"| `{target}` |"))
    assert triton_of(target) in row
    for card in PROFILES["cards"].values():
        if card["image"] == target:
            assert re.sub(r" \d+GB", "", card["name"]) in row


def test_hadolint_finds_nothing():
    hadolint = shutil.which("hadolint", path=sysconfig.get_path("scripts"))
    if not (hadolint := hadolint or shutil.which("hadolint")):
        assert not os.environ.get("CI"), "CI must install hadolint"
        pytest.skip("hadolint is not installed; the dev extra brings it on Linux")
    result = subprocess.run([hadolint, "Dockerfile"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda", "thor", "spark", "gfx950"])
def test_pypi_has_a_wheel_of_everything_for_the_images_platform(target, tmp_path):
    """Only metadata is fetched. The other targets need a part of what these need."""
    stage = STAGES[target]
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = (ROOT / "constraints.txt").read_text()
    if target in ROCM:
        wanted = [name for name in wanted if not name.startswith(("torch", "triton"))]
    else:
        wanted += pins.splitlines()
    (tmp_path / "wanted.txt").write_text("\n".join(wanted))
    (tmp_path / "override.txt").write_text(f"triton=={triton_of(target)}")
    machine = "aarch64" if stage.steps("aarch64") else "x86_64"
    command = [sys.executable, "-m", "uv", "pip", "compile", "wanted.txt", "--no-annotate"]
    command += ["--override", "override.txt", "--only-binary", ":all:"]
    # Every base is Ubuntu 24.04, whose own Python is 3.12.
    python = match[1] if (match := re.search(r"_py(3\.\d+)_", stage.image)) else "3.12"
    command += ["--python-version", python, "--python-platform", f"{machine}-manylinux_2_39"]
    env = os.environ | {"UV_CACHE_DIR": str(tmp_path.parent / "uv")}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ("\ntorch==" in result.stdout) == (target not in ROCM)
    # CUDA 12 builds have no code that Thor can run.
    assert ("\ncuda-toolkit==13." in result.stdout) == (target not in ROCM)
    for package in ("cuda-bindings", "nvidia-cuda-nvrtc"):  # for kernels/runtime/nvrtc.py
        assert (f"\n{package}==13." in f"\n{result.stdout}") == (target not in ROCM)
