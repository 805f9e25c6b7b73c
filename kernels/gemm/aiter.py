"""MXFP4 experts on AMD's AITER library, for gfx950. Written against its release 0.1.20.post1.

It takes gated SiLU experts without biases. AITER rounds an activation group's scale up from a
mantissa of 1.5, where the checkpoints do so from 1.75, and some of its small-batch kernels do not
quantize activations at all. So it is as accurate as the reference, but differs from it more than
`native` does.
"""

import contextlib
import fcntl
import importlib
import importlib.metadata
import importlib.util
import os
import socket
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.runtime.launch import cdiv, in_dry_run
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import QuantWeight

# The hidden size comes in tiles of 256. An expert's width may come in tiles of 128, and AITER has
# tuned kernels for such widths, as for MiniMax's 384 on each of four ranks.
ALIGNMENT, WIDTH_ALIGNMENT = 256, 128


def version() -> str:
    """AITER's version. This imports nothing, so it also works for an AITER that fails to load."""
    try:
        return importlib.metadata.version("amd-aiter")
    except importlib.metadata.PackageNotFoundError:  # a source tree on the path
        return str(getattr(sys.modules.get("aiter"), "__version__", "of unknown version"))


class Experts:
    """A rank's routed experts on AITER's `fused_moe`, with weights in its shuffled layout."""

    takes_padding = False  # Its sort indexes by every expert id, so none may be -1.

    def __init__(
        self,
        spec: FeedForward,
        local_experts: Sequence[int],
        num_experts: int,
        dtype: torch.dtype,
        workspace: Workspace,
        disabled: frozenset[str] = frozenset(),
    ) -> None:
        del workspace, disabled  # AITER allocates its scratch memory and picks its kernels itself.
        biases = spec.gate_bias, spec.up_bias, spec.down_bias
        if (
            spec.gate is None
            or spec.activation.name != "silu"
            or any(b is not None for b in biases)
        ):
            raise ValueError("AITER takes only gated SiLU experts without biases")
        device = spec.up.codes.device
        self.hidden, self.dtype = spec.up.k, dtype
        # AITER finds an expert's weights by counting the local experts before it.
        order = sorted(range(len(local_experts)), key=local_experts.__getitem__)
        hidden = cdiv(spec.up.k, ALIGNMENT) * ALIGNMENT
        width = cdiv(spec.up.n, WIDTH_ALIGNMENT) * WIDTH_ALIGNMENT
        w1 = _stack([spec.gate, spec.up], order, width, hidden)
        w2 = _stack([spec.down], order, hidden, width)
        self.nbytes = sum(tensor.nbytes for tensor in (*w1, *w2))
        self.expert_mask: Tensor | None = None
        if len(local_experts) < num_experts:  # The mask gets one more expert, on no rank.
            mask = [expert in local_experts for expert in range(num_experts + 1)]
            self.expert_mask = torch.tensor(mask, dtype=torch.int32, device=device)
        self.w1, self.w2 = w1[0], w2[0]
        if device.type != "meta":  # Bytes can be counted without the library.
            self.library = load()
            self.w1, self.w1_scale = self._shuffle(*w1)
            self.w2, self.w2_scale = self._shuffle(*w2)

    def map_stacks(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replace each large tensor [E, ...], before the first call, to offload the experts."""
        self.w1, self.w2 = function(self.w1), function(self.w2)
        self.w1.is_shuffled = self.w2.is_shuffled = True  # type: ignore[attr-defined]

    def kernels_for(self, num_tokens: int, top_k: int = 1) -> frozenset[str]:
        """The names of the kernels that such a batch launches."""
        return frozenset({"aiter"})

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        if in_dry_run():  # AITER would really launch, and follow ids that were never written.
            return torch.empty_like(x)
        if self.hidden % ALIGNMENT:
            x = F.pad(x, (0, -self.hidden % ALIGNMENT))
        if self.expert_mask is not None:
            # AITER looks its tuned kernels up as if each token's last route were a dummy.
            topk_ids = F.pad(topk_ids, (0, 1), value=len(self.expert_mask) - 1)
            topk_weights = F.pad(topk_weights, (0, 1))
        out: Tensor = self.library.fused_moe(
            x.contiguous(),
            self.w1,
            self.w2,
            topk_weights.contiguous(),
            topk_ids.contiguous(),
            expert_mask=self.expert_mask,
            activation=self.library.aiter.ActivationType.Silu,
            quant_type=self.library.aiter.QuantType.per_1x32,
            doweight_stage1=False,
            w1_scale=self.w1_scale,
            w2_scale=self.w2_scale,
            dtype=self.dtype,
        )
        return out[:, : self.hidden].contiguous()

    def _shuffle(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        shuffled = self.library.shuffle_weight(codes.view(torch.float4_e2m1fn_x2), layout=(16, 16))
        # This attribute selects the kernels for shuffled weights. A view or copy would lose it.
        shuffled.is_shuffled = True
        return shuffled, self.library.e8m0_shuffle(scales.flatten(0, 1)).view(torch.float8_e8m0fnu)


def _stack(
    parts: Sequence[QuantWeight], order: Sequence[int], n: int, k: int
) -> tuple[Tensor, Tensor]:
    """Stack the parts' codes and scales one below the other, each padded to [n, k] by zeros."""
    codes = parts[0].codes.new_zeros(len(order), len(parts), n, k // 2)
    # The scale shuffle works in tiles of 8 scales, and would itself pad with uninitialized bytes.
    scales = codes.new_zeros(len(order), len(parts), n, cdiv(k, 256) * 8)
    for index, part in enumerate(parts):
        assert part.scales is not None
        codes[:, index, : part.n, : part.k // 2] = part.codes[list(order)]
        scales[:, index, : part.n, : part.k // 32] = part.scales[list(order)]
    return codes.flatten(1, 2), scales.flatten(1, 2)


def load() -> SimpleNamespace:
    """Import AITER. This is done late, since it loads compiled code, and may first build it."""
    for folder in _build_folders():
        remove_stale_locks(folder)
    return SimpleNamespace(
        aiter=importlib.import_module("aiter"),
        fused_moe=importlib.import_module("aiter.fused_moe").fused_moe,
        shuffle_weight=importlib.import_module("aiter.ops.shuffle").shuffle_weight,
        e8m0_shuffle=importlib.import_module("aiter.utility.fp4_utils").e8m0_shuffle,
    )


def remove_stale_locks(folder: Path) -> None:
    """Remove the build locks of AITER's whose process id has since gone to another process.

    A lock holds its owner's process id and host name, and AITER waits for as long as that id is in
    use. A restarted container has its old files and host name, and gives out the same ids again.
    """
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # Another rank could replace a lock that we judged.
        for lock in folder.glob("lock_*"):
            with contextlib.suppress(OSError, ValueError, psutil.Error):
                pid, host = lock.read_text().split()
                is_local = host == socket.gethostname()
                if is_local and psutil.Process(int(pid)).create_time() > lock.stat().st_mtime:
                    lock.unlink()


def _build_folders() -> list[Path]:
    """The folders in which AITER may compile. There are none once this process has imported it."""
    if "aiter" in sys.modules or not (spec := importlib.util.find_spec("aiter")):
        return []
    roots = [f"{package}/jit" for package in spec.submodule_search_locations or ()]
    roots += filter(None, [os.environ.get("AITER_JIT_DIR"), os.path.expanduser("~/.aiter/jit")])
    return [Path(root, "build") for root in roots]
