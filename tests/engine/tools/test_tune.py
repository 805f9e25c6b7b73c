import pytest
import torch

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Ranks
from nibble.engine.errors import ConfigError
from nibble.engine.tools.tune import model_jobs, tune
from nibble.engine.worker.startup.load_model import load_model
from tests.support import DEVICE, ON_GPU


def test_each_distinct_layer_of_a_model_is_tuned_once(tmp_path):
    config = EngineConfig(str(tiny_checkpoint(tmp_path)), dtype="float16", quantization="nvfp4")
    model = load_model(config, Ranks(), DEVICE, triton=True, checking=True)
    jobs = list(model_jobs(model))
    assert len({job.key for job in jobs}) == len(jobs) >= 3  # at least QKV, output and experts
    (experts,) = (job for job in jobs if "nvfp4" in job.key)
    assert experts.top_k == model.blocks[1].router.top_k
    assert experts.dtype == torch.float16


@pytest.mark.skipif(ON_GPU, reason="there is a GPU")
def test_tuning_without_a_gpu_is_refused():
    with pytest.raises(ConfigError, match="no GPU"):
        tune(EngineConfig("any"))
