"""Prints the default that the tuner claims for each job, and what vLLM's own oracles pick.

It runs in a process of its own, because vLLM's modules keep the stand-ins that they import.
"""

import json
import sys
from dataclasses import replace
from enum import Enum
from importlib import import_module
from unittest.mock import MagicMock, patch

import torch

from moe.activations import get_activation
from moe.formats.registry import FORMATS
from moe.tiles.gpu import Gpu
from tuner.config.job import Job, split_shape
from tuner.config.presets import presets
from tuner.peers.backends.common import vllm_module
from tuner.peers.registry import default_backend
from tuner.peers.vllm import VLLM_ACTIVATIONS, as_if_on

# These oracles use a name that another gives to a different kernel.
RENAMED = {
    ("mxfp4", "triton"): "triton_kernels",
    ("fp8_channel", "vllm_cutlass"): "cutlass",
    ("int4_a8", "cutlass"): "cutlass_w4a8",
}
# A GPU machine has these libraries once `pip install vllm` has run.
INSTALLED = {
    "vllm.utils.flashinfer": (
        "has_flashinfer",
        *("has_flashinfer_trtllm_fused_moe", "has_flashinfer_cutlass_fused_moe"),
        *("has_flashinfer_cutedsl_moe_bf16", "has_flashinfer_cutedsl_moe_nvfp4"),
    ),
    "vllm.utils.import_utils": ("has_humming", "has_triton_kernels", "has_deep_gemm"),
}


def moe_config(job):
    package, config = vllm_module("fused_moe"), vllm_module("fused_moe.config")
    parallel = package.FusedMoEParallelConfig.make_no_parallel()
    activation = VLLM_ACTIVATIONS[get_activation(job.activation).family]
    return package.FusedMoEConfig(
        num_experts=job.shape.total_experts,
        num_logical_experts=job.shape.total_experts,
        num_local_experts=job.shape.num_experts,
        experts_per_token=job.shape.top_k,
        hidden_dim=job.shape.hidden_size,
        intermediate_size=job.layer["intermediate_size"],
        activation=package.MoEActivation[activation],
        has_bias=job.layer.get("expert_bias", False),
        in_dtype=torch.float16 if job.format == "fp16" else torch.bfloat16,
        device=torch.device("cpu"),
        routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=replace(parallel, tp_size=job.tp, ep_size=job.ep, use_ep=job.ep > 1),
    )


def pick(job):
    """Each oracle gets the arguments that the usual checkpoint of the format gives it."""
    keys, config = vllm_module("quantization.utils.quant_utils"), moe_config(job)

    def oracle(name):
        return vllm_module(f"fused_moe.oracle.{name}")

    fp8 = {
        "fp8": (keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym, False),
        "fp8_channel": (keys.kFp8StaticChannelSym, keys.kFp8DynamicTokenSym, True),
        "fp8_tensor": (keys.kFp8StaticTensorSym, keys.kFp8StaticTensorSym, False),
    }
    if job.format in fp8:
        return oracle("fp8").select_fp8_moe_backend(config, *fp8[job.format])
    if job.format in ("int4", "int8"):
        from compressed_tensors.quantization import QuantizationArgs

        bits, group = int(job.format[-1]), job.shape.up_block[1]
        scheme = QuantizationArgs(num_bits=bits, group_size=group or -1)
        key = {4: keys.kInt4Static32 if group == 32 else keys.kInt4Static, 8: keys.kInt8Static}
        return oracle("int_wna16").select_wna16_moe_backend(config, key[bits], scheme, False, False)
    if job.format == "int4_a8":
        return oracle("w4a8").select_w4a8_moe_backend(config)
    if job.format == "nvfp4":
        return oracle("nvfp4").select_nvfp4_moe_backend(
            config, keys.kNvfp4Static, keys.kNvfp4Dynamic
        )
    if job.format == "mxfp8":
        return oracle("mxfp8").select_mxfp8_moe_backend(config)
    if job.format.startswith("mxfp4") and job.activation == "swiglu_clamped":
        return oracle("mxfp4").select_mxfp4_moe_backend(config)
    if job.format.startswith("mxfp4"):
        return oracle("mxfp4").select_deepseek_v4_mxfp4_moe_backend(config)
    return oracle("unquantized").select_unquantized_moe_backend(config)


def ask(job):
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.platforms import current_platform

    generation = job.gpu.capability // 10
    with (
        set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))),
        as_if_on(job.gpu),
        patch.multiple(
            type(current_platform),
            is_cuda_alike=lambda _: True,
            support_deep_gemm=lambda _: generation >= 9,
            supports_fp8=lambda _: job.gpu.has_fp8,
        ),
        patch("vllm._custom_ops.cutlass_group_gemm_supported", lambda _: generation in (9, 10)),
    ):
        import_module("vllm.utils.deep_gemm").is_deep_gemm_supported.cache_clear()
        name = pick(job)[0].name.lower()
    name = name.partition("_mxfp4")[0]  # TRT-LLM has a variant for each type of activations.
    return RENAMED.get((job.format, name), name)


def pretend_installed():
    vllm_module("fused_moe")
    sys.modules["vllm.vllm_flash_attn"] = MagicMock()  # It is compiled, and plays no part here.
    kinds = {name.upper(): name for name in ("indexed", "grouped_contiguous", "grouped_masked")}
    import_module("vllm.utils.humming").GemmType = Enum("GemmType", kinds)
    for source, names in INSTALLED.items():
        for name in names:
            original = getattr(import_module(source), name)
            for key, module in list(sys.modules.items()):
                if key.startswith("vllm.") and vars(module).get(name) is original:
                    setattr(module, name, lambda: True)


def jobs():
    """Every format that vLLM has an oracle for, and the three layers that change its choice."""
    models, gpus = presets("model"), presets("hw")
    qwen = models["qwen3_30b"]
    cases = {name: (qwen, name, 1) for name in FORMATS if name not in ("fp32", "bf12", "fp7")}
    cases["fp8 ep=2"] = qwen, "fp8", 2
    cases["bf16 with biases"] = qwen | {"expert_bias": True}, "bf16", 1
    cases["gpt-oss"] = models["gpt_oss_20b"], "mxfp4", 1
    for name, (layer, format, ep) in cases.items():
        shape = split_shape(layer, format, ep=ep)
        for hw in ("a100", "l40s", "h100", "b200"):
            yield f"{name} on {hw}", Job(name, layer, shape, Gpu(**gpus[hw]), ep=ep)


if __name__ == "__main__":
    pretend_installed()
    known = {name: job for name, job in jobs() if default_backend(job)}
    print(json.dumps({name: (default_backend(job), ask(job)) for name, job in known.items()}))
