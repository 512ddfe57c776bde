"""Takes the place of torchtitan's `RoutedExperts`, with the same children and parameters."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.config import Configurable, OverrideConfig, apply_overrides, derive, override
from torchtitan.models.common.moe import GroupedExperts, RoutedExperts
from torchtitan.models.gpt_oss.moe import GptOssGroupedExperts, ScaleBiasForward

from moe.functional import fused_experts


class FusedRoutedExperts(RoutedExperts):
    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        pass

    # torchtitan's sharding plans go by these arguments' names.
    def forward(
        self,
        x_BLD: Tensor,
        topk_scores_BLK: Tensor,
        topk_expert_ids_BLK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
    ) -> Tensor:
        x, weights, ids = (t.flatten(0, 1) for t in (x_BLD, topk_scores_BLK, topk_expert_ids_BLK))
        dispatcher = self.token_dispatcher
        if getattr(dispatcher, "ep_mesh", None) is None:
            return _run(self.inner_experts, x, ids, weights).view(x_BLD.shape)
        # Each pick arrives as a row, sorted by expert, and is weighed on its way back.
        rows, counts, way_back = dispatcher.dispatch(x, weights, ids, num_local_tokens_per_expert_E)
        places = torch.arange(rows.shape[0], device=rows.device)[:, None]
        ids = torch.bucketize(places, counts.to(rows.device).cumsum(0), right=True)
        rows = _run(self.inner_experts, rows, ids, torch.ones_like(ids, dtype=torch.float32))
        return dispatcher.combine(rows, way_back, x).view(x_BLD.shape[0], -1, x_BLD.shape[2])


@override(target=RoutedExperts.Config, description="Routed experts on moe's fused kernels.")
def fused(config: RoutedExperts.Config) -> FusedRoutedExperts.Config:
    _check_kinds(config._owner, config.inner_experts._owner)
    return derive(config, FusedRoutedExperts.Config)


def use_in_torchtitan(target: Any) -> None:
    if isinstance(target, nn.Module):
        found = [module for module in target.modules() if isinstance(module, RoutedExperts)]
        for module in found:
            _check_kinds(type(module), type(module.inner_experts))
            if module._parallelized:
                raise ValueError("the model is already parallelized: make this call before that")
        for module in found:
            module.__class__ = FusedRoutedExperts
    elif isinstance(target, Configurable.Config):
        found = apply_overrides(OverrideConfig(imports=[f"{__name__}.fused"]), target)
    else:
        raise ValueError(
            f"target is a {type(target).__name__}: pass torchtitan's Trainer.Config, a model's "
            "config, or a model"
        )
    if not found:
        raise ValueError("the model has no routed experts: pick one of torchtitan's MoE flavours")


def _check_kinds(outer: type, inner: type) -> None:
    """Refuse subclasses, such as a low-precision converter's, since their maths differs."""
    known = RoutedExperts, FusedRoutedExperts, GroupedExperts, GptOssGroupedExperts
    for kind in (outer, inner):
        if kind not in known:
            raise ValueError(
                f"the experts are {kind.__name__}, which these kernels do not stand in for: leave "
                "out the converter or override that made them"
            )


def _run(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Run the experts in bfloat16, as torchtitan runs its own."""
    if isinstance(experts, GptOssGroupedExperts):
        gate_up, down = _local(experts.mlp1_weight_EGD), _local(experts.mlp2_weight_EDF)
        mesh: Any = getattr(experts.mlp1_weight_EGD, "device_mesh", None)
        names = () if mesh is None else mesh.mesh_dim_names
        ranks = mesh.size(names.index("tp")) if "tp" in names else 1
        bias = ScaleBiasForward.apply(_local(experts.mlp2_bias_ED), ranks, torch.bfloat16)
        keywords: dict[str, Any] = {
            "activation": f"swiglu_clamped(limit={experts.swiglu_limit})",
            "gate_up_bias": _local(experts.mlp1_bias_EG),
            "down_bias": bias,
            "interleaved": True,
        }
    else:
        gate_up = torch.cat((_local(experts.w1_EFD), _local(experts.w3_EFD)), 1)
        down, keywords = _local(experts.w2_EDF), {}
    return fused_experts(x.bfloat16(), gate_up, down, ids, weights, **keywords).to(x.dtype)


def _local(parameter: Any) -> Tensor:
    return (parameter.to_local() if hasattr(parameter, "to_local") else parameter).bfloat16()
