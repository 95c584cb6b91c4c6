"""Have FlashAttention-4 write the sm_100a PTX of one forward kernel into a folder. Needs no GPU.

usage: python flash_attention_ptx.py causal|pair|mla FOLDER
"""

import os
import sys
from types import SimpleNamespace

B200_SMS = 148


def main(variant, folder):
    # The libraries read these when they are imported.
    os.environ["FLASH_ATTENTION_ARCH"] = os.environ["CUTE_DSL_ARCH"] = "sm_100a"
    os.environ["FLASH_ATTENTION_NUM_SMS"] = str(B200_SMS)
    os.environ["FLASH_ATTENTION_MLA_1CTA"] = os.environ["CUTE_DSL_NO_CACHE"] = "1"
    os.environ["CUTE_DSL_KEEP"], os.environ["CUTE_DSL_DUMP_DIR"] = "ptx", folder

    import cutlass.utils
    import torch
    from flash_attn.cute.interface import _flash_attn_fwd
    from torch._subclasses.fake_tensor import FakeTensorMode

    cutlass.utils.HardwareInfo = lambda: SimpleNamespace(get_device_multiprocessor_count=lambda: B200_SMS)

    def tensor(tokens, heads, depth):
        return torch.empty(2, tokens, heads, depth, dtype=torch.bfloat16, device="cuda")

    # Lengths are run-time values. These only steer the choice of kernel.
    with FakeTensorMode():
        if variant == "mla":
            _flash_attn_fwd(
                tensor(1, 64, 64), tensor(1024, 1, 64), tensor(1024, 1, 512), qv=tensor(1, 64, 512)
            )
        else:
            q, k, v = (tensor(4096, 16, 128) for _ in range(3))
            _flash_attn_fwd(q, k, v, causal=variant == "causal")


if __name__ == "__main__":
    main(*sys.argv[1:])
