"""The quantisation method and the runner that put our kernels into SGLang's `FusedMoE`."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore, MoeQuantInfo
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner, register_moe_runner_core
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args
from sglang.srt.utils import is_cuda

from moe.functional import fused_experts
from moe.integrations.serving import NAMES
from moe.integrations.serving.backends import balancer_refusal, served_format, unchanged_reason
from moe.integrations.serving.warmup import warm_up
from moe.integrations.sglang import activations, limits
from moe.integrations.sglang.hooks import attach
from moe.integrations.sglang.loading import create_parameters, plain_layout
from moe.integrations.sglang.stored import Declined, Stored, describe
from moe.integrations.sglang.weights import Weights
from moe.runtime.launch import INTERPRETED


@cache
def install() -> None:
    for name in NAMES:
        register_moe_runner_core(name, Core)
    attach(f"{FusedMoE.__module__}.FusedMoE.__init__", _offer_method, HookType.BEFORE)
    build = "sglang.srt.model_loader.loader._initialize_model"
    attach(build, _build_model, HookType.AROUND)


def _requested() -> str | None:
    """Our name, if the user gave it for the model that is being built."""
    given = get_server_args()
    draft = given.speculative_moe_runner_backend if utils.is_draft_moe_model() else None
    name = draft or given.moe_runner_backend
    return name if name in NAMES else None


def _say_declined(backend: str, reason: str) -> None:
    if get_parallel().tp_rank == 0:
        limits.say_declined(backend, reason)


_architecture = ""  # This names the model that is being built.


def _build_model(build: Any, model_config: Any, *arguments: Any, **keywords: Any) -> Any:
    global _architecture
    _architecture = model_config.hf_config.architectures[0]
    model, backend = build(model_config, *arguments, **keywords), _requested()
    fused = any(isinstance(module, FusedMoE) for module in model.modules())
    if backend and not fused and not utils.is_draft_moe_model():
        _say_declined(backend, f"{_architecture} has none of SGLang's FusedMoE layers")
    return model


def _offer_method(layer: Any, *arguments: Any, **keywords: Any) -> Any:
    if (backend := _requested()) is None:
        return None
    own = type(layer) is not FusedMoE or keywords.get("quant_method") is not None
    if own or _architecture.startswith(limits.OWN_EXPERTS):
        _say_declined(backend, "this model has its own code for them")
        return None
    return (layer, *arguments), keywords | {"quant_method": Method(backend)}


@dataclass
class RunnerArguments(MoeQuantInfo):
    for_experts: dict[str, Any]


class Method(FusedMoEMethodBase):
    """Lets SGLang's own method load the checkpoint. If we decline, that one takes our place."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._top_k: int | None = None  # The kernels are compiled for this many experts a token.

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        config, quantization = layer.moe_runner_config, layer.quant_config
        own = quantization and quantization.get_quant_method(layer, layer.layer_name)
        own, own_scheme = own or UnquantizedFusedMoEMethod(), layer.scheme
        try:
            self._activation = _checked_activation(config)
            loader = plain_layout(own, layer)
            self._stored = stored = describe(loader, layer)
            _check_layout(stored, layer)
        except Declined as reason:
            _say_declined(self._backend, str(reason))
            layer.quant_method, layer.scheme = own, own_scheme
            own.create_weights(layer=layer, **arguments)
            return
        loaded = stored.online or stored.scheme.format
        format = served_format(self._backend, loaded, stored.fp8_activations)
        self._unpacked = balancer_refusal(format) if get_exec().moe.enable_eplb else None
        if self._unpacked:
            format = loaded
        self._weights = Weights(layer, stored, format, activations.is_interleaved(config))
        layer.weight_load_method, loader.moe_runner_config = loader, config
        arguments["weight_loader"] = self._weights.guard(arguments["weight_loader"])
        create_parameters(loader, layer, stored, **arguments)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.runner = MoeRunner(utils.resolve_moe_runner_backend(self._backend), moe_runner_config)

    def process_weights_after_loading(self, layer: Any) -> None:
        weights, config = self._weights, layer.moe_runner_config
        if weights.arguments:
            weights.convert_update()
            return
        reason = weights.convert_first_load(check_scales=get_server_args().load_format != "dummy")
        unchanged = unchanged_reason(self._backend, weights.format)
        if unchanged and get_parallel().tp_rank == 0:
            limits.say_unchanged(self._backend, self._unpacked or reason or unchanged)
        settings = {
            "activation": self._activation,
            "weight_on_input": config.apply_router_weight_on_input,
            "total_experts": max(config.num_experts, layer.num_local_experts),
            "batch_invariant": bool(get_exec().deterministic.enable_deterministic_inference),
        }
        self._arguments = RunnerArguments(weights.arguments | settings)
        if config.top_k:
            self._warm_up(config.top_k, layer.params_dtype)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        # Some models do not give `top_k`. SGLang runs a model once before it serves with it.
        if (top_k := dispatch_output.topk_output.topk_ids.shape[1]) != self._top_k:
            self._warm_up(top_k, layer.params_dtype)
        return self.runner.run(dispatch_output, self._arguments)

    @torch.compiler.disable
    def _warm_up(self, top_k: int, dtype: torch.dtype) -> None:
        warm_up(self._arguments.for_experts, top_k, dtype, None, limits.log)
        self._top_k = top_k


class Core(DispatchMoeRunnerCore):
    @property
    def runner_backend(self) -> Any:
        return self.config.runner_backend

    def run_from_dispatch(
        self,
        dispatch_output: Any,
        quant_info: RunnerArguments,
        runner_config: Any,
        hooks: Any = None,
    ) -> Any:
        x, routed = dispatch_output.hidden_states, dispatch_output.topk_output
        weights, factor = routed.topk_weights.float(), runner_config.routed_scaling_factor
        if factor not in (None, 1) and not runner_config.apply_router_weight_on_input:
            weights, factor = weights * factor, None
        # The result never overwrites `x`, which shared experts may be reading on another stream.
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            out = x.new_empty(x.shape)
        ids = routed.topk_ids.int()
        fused_experts(x, topk_ids=ids, topk_weights=weights, out=out, **quant_info.for_experts)
        return StandardCombineInput(out if factor in (None, 1) else out.mul_(factor))


def _checked_activation(config: Any) -> str:
    """Our name for the activation. Raises `Declined` for any cause other than the weights."""
    if not (INTERPRETED or (is_cuda() and torch.cuda.get_device_capability() >= (8, 0))):
        raise Declined("it needs an NVIDIA GPU, from Ampere on")
    if not (chosen := utils.get_moe_runner_backend()).is_auto():
        raise Declined(f"SGLang requires {chosen.value} here")
    if not (dispatch := utils.get_moe_a2a_backend()).is_none():
        raise Declined(f"it does not work with the all-to-all back end {dispatch.value}")
    if config.no_combine:
        raise Declined("this model needs each expert's output before their sum")
    try:
        return activations.translate(config)
    except ValueError as error:
        raise Declined(str(error)) from error


def _check_layout(stored: Stored, layer: Any) -> None:
    format, size = stored.scheme.format, layer.intermediate_size_per_partition
    if not activations.is_interleaved(layer.moe_runner_config):
        if reason := limits.split_refusal(format, stored.block, size):
            raise Declined(reason)
    elif stored.scales and format != "mxfp4":
        raise Declined(f"it does not take {format} experts whose gate and up rows alternate")
