"""vLLM's method for 16-bit experts, on our kernels."""

from typing import Any

from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

from moe.integrations.vllm import packing
from moe.integrations.vllm.experts import MoeExperts
from moe.integrations.vllm.plugin import PACKED


class UnquantizedMethod(UnquantizedFusedMoEMethod):
    OWN_METHODS = ()
    moe_kernel: Any

    def __init__(self, moe: FusedMoEConfig) -> None:
        FusedMoEMethodBase.__init__(self, moe)  # The parent's would ask the oracle.
        self.unquantized_backend, self.experts_cls = UnquantizedMoeBackend.OOT, MoeExperts
        self.supports_pre_processed_weights = True
        self.packs = moe.moe_backend == PACKED

    def process_weights_after_loading(self, layer: Any) -> None:
        """It runs again after each reload, whose results land in the first run's tensors."""
        first = self.moe_kernel is None
        if first and self.packs and (reason := packing.refusal(layer)):
            packing.say_unpacked(reason)
            self.packs = False
        if self.packs:
            packing.pack(layer, release=first)
        if first:
            self._init_moe_kernel(layer)
            self.moe_kernel.fused_experts.process_weights_after_loading(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> FusedMoEQuantConfig:
        plain = super().get_fused_moe_quant_config(layer)
        if not self.packs:
            return plain
        kept = ("w1_bias", "w2_bias", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit")
        return FusedMoEQuantConfig.make(
            w1_scale=layer.w13_weight_scale,
            w2_scale=layer.w2_weight_scale,
            **{name: getattr(plain, name) for name in kept},
        )
