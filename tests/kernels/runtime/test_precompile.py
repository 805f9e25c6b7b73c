import os
import subprocess
import sys

# In a process of its own, since this one may run Triton's interpreter. The driver cannot launch.
SCRIPT = """
import threading
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from nibble.kernels.runtime.launch import launch_kernel
from nibble.kernels.runtime.precompile import compiling_only


@triton.jit
def fill(OUT, SIZE: tl.constexpr):
    tl.store(OUT + tl.arange(0, SIZE), 1)


launchers, compilers = [], []
driver = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    launcher_cls=lambda source, metadata: launchers.append(metadata.name),
)
triton.runtime.driver.set_active(driver)
triton.knobs.compilation.listener = lambda **_: compilers.append(threading.current_thread())
run, out = triton.JITFunction.run, torch.zeros(64)
with compiling_only():
    for size in (16, 32, 16, 3):  # the last does not compile
        launch_kernel(fill, (1,), out, SIZE=size)
    assert triton.JITFunction.run is run
assert not out.any()
assert launchers == ["fill", "fill"]
for size in (16, 32):
    fill.warmup(out, SIZE=size, grid=(1,))
assert len(compilers) == 2 and threading.main_thread() not in compilers
"""


def test_a_dry_pass_compiles_each_variant_once_in_threads_and_launches_nothing(tmp_path):
    script = tmp_path / "dry_pass.py"
    script.write_text(SCRIPT)
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
