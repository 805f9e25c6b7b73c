"""The causal convolution of recurrent layers in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.reference.states import gather_states, scatter_states
from nibble.kernels.specs import Convolution, RecurrentMetadata


def convolve(
    x: Tensor, conv_state: Tensor, metadata: RecurrentMetadata, spec: Convolution
) -> Tensor:
    out, state_len = torch.zeros_like(x, memory_format=torch.contiguous_format), conv_state.shape[1]
    query_lens = metadata.query_start_loc.diff().long()
    valid = query_lens > 0
    if not (out.numel() and valid.any()):
        return out
    query_lens = query_lens[valid]
    read_slots, write_slots = metadata.read_slots[valid], metadata.write_slots[valid]
    # All sequences are concatenated, each after its own conv_state.
    seq_ids = torch.repeat_interleave(query_lens)
    state_offsets = torch.arange(state_len, device=x.device)
    window_starts = torch.arange(len(seq_ids), device=x.device) + seq_ids * state_len
    ends = (query_lens + state_len).cumsum(0)[:, None]
    inputs = x.new_empty(
        (len(seq_ids) + len(query_lens) * state_len, x.shape[1]), dtype=torch.float32
    )
    inputs[window_starts + state_len] = x[: len(seq_ids)].float()
    starts = ends - query_lens[:, None] - state_len
    inputs[starts + state_offsets] = gather_states(conv_state, read_slots)
    scatter_states(conv_state, write_slots, inputs[ends - state_len + state_offsets])

    length = len(inputs) - state_len
    acc = inputs[:length] * spec.weight[0].float()
    for tap in range(1, state_len + 1):
        acc.addcmul_(inputs[tap : tap + length], spec.weight[tap].float())
    acc = acc[window_starts]
    out[: len(seq_ids)] = F.silu(acc if spec.bias is None else acc + spec.bias, inplace=True)
    return out
