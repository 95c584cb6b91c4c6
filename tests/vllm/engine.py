"""One attention layer in vLLM's own classes, with its configuration, cache and metadata, on the CPU.

What vLLM does only on a GPU is replaced here: its platform's answers, and three operators of MLA's prefill.
"""

import json
import sys
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import torch

sys.modules.setdefault("vllm._C_stable_libtorch", ModuleType("its operators need libcuda"))

import vllm.platforms
from vllm.platforms.cuda import CudaPlatformBase
from vllm.platforms.interface import DeviceCapability, UnspecifiedPlatform

PAGES = 24


class HostPlatform(UnspecifiedPlatform):
    """It chooses a backend as on CUDA."""

    device_type = device_name = "cpu"
    get_attn_backend_cls = classmethod(CudaPlatformBase.get_attn_backend_cls.__func__)

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def is_pin_memory_available(cls):
        return False


vllm.platforms._current_platform = HostPlatform()

from vllm.config import AttentionConfig, CacheConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.utils import AttentionGroup

import attnc.vllm

attnc.vllm.register()
registry._run_in_subprocess = lambda inspect: inspect()  # which would import vLLM again, for each model

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 64}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SIZES}
DEEPSEEK = {"model_type": "deepseek_v2", "architectures": ["DeepseekV2ForCausalLM"], **SIZES}
DEEPSEEK |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


@cache
def _model_config(folder, model):
    (folder := folder / str(abs(hash(model)))).mkdir()
    (folder / "config.json").write_text(model)
    return ModelConfig(str(folder), skip_tokenizer_init=True, dtype="bfloat16", max_model_len=512)


@contextmanager
def configured(folder, model=LLAMA, cache_dtype="auto", block_size=16, **attention):
    config = VllmConfig(
        model_config=_model_config(folder, json.dumps(model)),
        cache_config=CacheConfig(cache_dtype=cache_dtype, block_size=block_size),
        attention_config=AttentionConfig(backend="attnc", **attention),
    )
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.inference_mode():
        yield config


class Engine:
    """Steps a layer through batches, each a list of (request, new tokens), as vLLM's runner would."""

    def __init__(self, config, layer, heads_first=False):
        self.config, self.layer = config, layer
        layer.process_weights_after_loading()
        spec = get_kv_cache_layer_configs(config)[layer.layer_name].spec
        group = AttentionGroup(layer.get_attn_backend(), [layer.layer_name], spec, 0)
        group.create_metadata_builders(config, torch.device("cpu"), spec.block_size)
        self.builder, self.page_size = group.get_metadata_builder(), spec.block_size
        order = (0, 1, 2, 3) if heads_first else (0, 2, 1, 3)
        shape = (PAGES, spec.num_heads, spec.block_size, spec.state_content_size_bytes)
        self.memory = torch.empty_permuted(shape, order, dtype=torch.uint8).fill_(0xFF)  # NaN in every type
        layer.bind_kv_cache(self.memory.view(spec.dtype))
        self.free = torch.randperm(PAGES - 1).add(1).tolist()
        self.pages, self.lengths = {}, {}

    def share_prefix(self, request, other, tokens):
        self.pages[request], self.lengths[request] = self.pages[other][: tokens // self.page_size], tokens

    def slots(self, request, count):
        pages, start = self.pages.setdefault(request, []), self.lengths.get(request, 0)
        self.lengths[request] = start + count
        while len(pages) * self.page_size < start + count:
            pages.append(self.free.pop())
        return [
            pages[n // self.page_size] * self.page_size + n % self.page_size
            for n in range(start, start + count)
        ]

    def step(self, batch, inputs, padding=(0, 0), **options):
        """`padding` is the requests and tokens that are added for a graph's size."""
        slots = [slot for request, count in batch for slot in self.slots(request, count)]
        counts = [count for _, count in batch] + [0] * padding[0]
        starts = torch.tensor([0, *counts], dtype=torch.int32).cumsum(0, dtype=torch.int32)
        lengths = torch.tensor([self.lengths[request] for request, _ in batch] + [0] * padding[0]).int()
        table = torch.zeros(len(counts), 512 // self.page_size, dtype=torch.int32)
        for row, (request, _) in zip(table, batch):
            row[: len(self.pages[request])] = torch.tensor(self.pages[request])
        mapping, name = torch.tensor(slots + [-1] * padding[1]), self.layer.layer_name
        common = CommonAttentionMetadata(
            *(
                starts,
                starts,
                lengths,
                len(counts),
                len(mapping),
                max(counts),
                int(lengths.max()),
                table,
                mapping,
            ),
            seq_lens_cpu_upper_bound=lengths,
        )
        inputs = [torch.cat([x, x.new_full((padding[1], *x.shape[1:]), torch.nan)]) for x in inputs]
        before = self.memory.clone()
        with set_forward_context(
            {name: self.builder.build(0, common)}, self.config, slot_mapping={name: mapping}
        ):
            out = self.layer(*inputs, **options)
        changed = (self.memory != before).flatten(1).any(1).nonzero().flatten().tolist()
        assert set(changed) == {slot // self.page_size for slot in slots}
        return out[: len(slots)]
