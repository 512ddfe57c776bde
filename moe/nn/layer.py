"""`MoELayer`: a router, its experts and the shared ones, on one device or many."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from moe.activations import get_activation
from moe.distributed.all_to_all import dispatch_and_combine
from moe.distributed.groups import Group, make_split
from moe.distributed.split_module import SplitModule, check_count, check_number, saved_tensors
from moe.formats.registry import PLAIN
from moe.hf.checkpoint import load
from moe.hf.config import keywords
from moe.inputs import Rule
from moe.nn import late_adapters, loaders, peft_base, side_stream
from moe.nn.call import flatten_call
from moe.nn.expert_load import NO_GRADIENT, check_kept
from moe.nn.latent import LatentProjections
from moe.nn.routed_experts import RoutedExperts
from moe.nn.router import Router, RouterOutput, RouterStats
from moe.nn.shared_experts import SharedExperts
from moe.nn.warmup import compile_kernels
from moe.torch_compat import in_backward

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

_KEYWORDS = "build the layer with the saved one's keywords"
_OPTIONAL_PARTS = (
    *("router.bias", "router.selection_bias", "experts.gate_up_bias", "experts.down_bias"),
    *("shared.down", "shared.down_bias", "shared.gate"),
    *("latent.down", "latent.down_bias", "latent.norm"),
)
loaders.register(
    loaders.Companions(("router.weight", "experts.down"), _OPTIONAL_PARTS, _KEYWORDS),
    loaders.Companions(
        ("router.weight", "experts.down"),
        ("router.weight_remainder",),
        "use load_state_dict(), which adds it to the weight",
        taken=True,
    ),
)


class MoELayer(nn.Module):
    """A Mixture-of-Experts feed-forward layer: [..., H] -> [..., H].

    Args:
        hidden_size: H.
        intermediate_size: I, of one routed expert.
        num_experts: E. Like the other sizes it is the whole layer's, however that is split.
        top_k: How many experts each token visits.
        activation: As `fused_experts` takes it, such as "relu2" or "swiglu(limit=10)".
        scoring: "softmax" over all experts, "sigmoid" or "sqrtsoftplus".
        renormalize: Divide a token's k weights by their sum.
        routed_scaling_factor: Then multiply them by this.
        num_groups: Cut the experts into this many consecutive groups...
        top_groups: ...and let a token pick only from its best ones.
        selection_bias: Add an fp32 buffer to the scores when picking, but not when weighing.
        router_bias: Add a parameter to the logits.
        router_dtype: The logits' dtype, if not the layer's.
        router_softcap: If not 0, the logits become this times tanh(logits / this).
        router_jitter: In training, multiply the input by uniform noise within 1 ± this.
        expert_bias: Give both of an expert's projections a bias.
        weight_on_input: Weigh the experts' inputs, and not their outputs.
        shared_intermediate_size: The shared experts' width, all together; 0 for none.
        shared_gate: Multiply their output by a learnt sigmoid gate.
        shared_activation: Theirs, if not `activation`.
        shared_bias: Give both of their projections a bias.
        shared_scaling_factor: Multiply their output by this.
        latent_size: If not 0, tokens are projected to this width for the routed experts, and back.
        latent_bias: Give both of those projections a bias.
        latent_norm_eps: If given, an RMS norm with this epsilon comes before the projection back.
        batch_invariant: Give a token the same bits whatever batch it is in.
        keep_stats: Leave each call's `RouterStats` in `stats`.
        tp_group: The ranks that split I.
        ep_group: The ranks that split E.
        mesh: Instead of those two, a mesh with a dimension named "tp", "ep" or both.
        ep_mode: "all_reduce" if the ranks of `ep_group` see the same tokens; "all_to_all" if each
            has its own.
    """

    _version = 1  # The state dict records this version.
    model_type: str | None = None  # the family in transformers, if a config named one
    _strict = False  # True during this layer's own `load_state_dict(strict=True)`

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        activation: str = "swiglu",
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        routed_scaling_factor: float = 1.0,
        num_groups: int = 1,
        top_groups: int = 1,
        selection_bias: bool = False,
        router_bias: bool = False,
        router_dtype: torch.dtype | None = None,
        router_softcap: float = 0.0,
        router_jitter: float = 0.0,
        expert_bias: bool = False,
        weight_on_input: bool = False,
        shared_intermediate_size: int = 0,
        shared_gate: bool = False,
        shared_activation: str | None = None,
        shared_bias: bool = False,
        shared_scaling_factor: float = 1.0,
        latent_size: int = 0,
        latent_bias: bool = False,
        latent_norm_eps: float | None = None,
        batch_invariant: bool = False,
        keep_stats: bool = False,
        tp_group: "ProcessGroup | DeviceMesh | None" = None,
        ep_group: "ProcessGroup | DeviceMesh | None" = None,
        mesh: "DeviceMesh | None" = None,
        ep_mode: str = "all_reduce",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("hidden_size", hidden_size)
        check_count("intermediate_size", intermediate_size)
        check_count("num_experts", num_experts)
        check_count("shared_intermediate_size", shared_intermediate_size, 0)
        if shared_gate and not shared_intermediate_size:
            raise ValueError("shared_gate=True has nothing to gate: pass shared_intermediate_size")
        check_number("shared_scaling_factor", shared_scaling_factor)
        check_count("latent_size", latent_size, 0)
        if latent_norm_eps is not None:
            check_number("latent_norm_eps", latent_norm_eps, 0)
        if (latent_bias or latent_norm_eps is not None) and not latent_size:
            raise ValueError("latent_bias and latent_norm_eps need projections: pass latent_size")
        if not 0 <= router_jitter < 1:
            raise ValueError(f"router_jitter={router_jitter!r}: use at least 0 and less than 1")
        if (dtype := dtype or torch.get_default_dtype()) not in PLAIN:
            raise ValueError(
                f"dtype={dtype!r}: use torch.bfloat16, float16 or float32, then call quantize() "
                "for a narrower format"
            )
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.num_experts, self.top_k, self.activation = num_experts, top_k, activation
        self.router_jitter = router_jitter or 0  # torch.compile would make 0.0 symbolic.
        self.latent_size, self.keep_stats = latent_size, keep_stats
        self.stats: RouterStats | None = None
        self.split = make_split(tp_group, ep_group, mesh, ep_mode)
        function = get_activation(activation)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.router = Router(
            (num_experts, hidden_size),
            Rule(top_k, scoring, bool(renormalize), routed_scaling_factor, num_groups, top_groups),
            self.split,
            bias=router_bias,
            selection_bias=selection_bias,
            logits_dtype=router_dtype,
            softcap=router_softcap,
            **factory,
        )
        self.experts = RoutedExperts(
            (num_experts, latent_size or hidden_size, intermediate_size),
            function,
            self.split,
            bias=expert_bias,
            weight_on_input=weight_on_input,
            **factory,
        )
        self.shared: SharedExperts | None = None
        if width := shared_intermediate_size:
            self.shared = SharedExperts(
                hidden_size,
                width,
                get_activation(shared_activation or activation),
                self.split,
                gate=shared_gate,
                bias=shared_bias,
                scale=shared_scaling_factor,
                **factory,
            )
        self.latent: LatentProjections | None = None
        if width := latent_size:
            self.latent = LatentProjections(
                hidden_size,
                width,
                self.split,
                bias=latent_bias,
                norm_eps=latent_norm_eps,
                **factory,
            )
        self.batch_invariant = batch_invariant
        loaders.watch_broadcasts()

    @classmethod
    def from_config(cls, config: Any, **overrides: Any) -> "MoELayer":
        """A layer with random weights, from a Hugging Face config: dict, object, file or folder."""
        return keywords.from_config(cls, config, **overrides)

    @classmethod
    def from_pretrained(cls, source: Any, layer: int | None = None, **overrides: Any) -> "MoELayer":
        """One layer of a safetensors checkpoint, from a folder or a hub id."""
        return load.from_pretrained(cls, source, layer, **overrides)

    @property
    def batch_invariant(self) -> bool:
        return self.router.batch_invariant

    @batch_invariant.setter
    def batch_invariant(self, value: bool) -> None:
        for part in self._parts():
            part.batch_invariant = bool(value)

    def forward(
        self,
        x: Tensor,
        *,
        topk_ids: Tensor | None = None,
        mask: Tensor | None = None,
        return_stats: bool = False,
    ) -> Any:
        """The output; with `return_stats`, the output and this call's `RouterStats`.

        Args:
            x: [..., H].
            topk_ids: [..., k], in place of the router's picks. It still gives their weights.
            mask: [...], bool. A row where it is False counts in no loss and no load.
            return_stats: Also return the router's losses and counts.
        """
        router, split = self.router, self.split
        rows, ids, mask = flatten_call(x, topk_ids, mask, self.hidden_size, self.top_k, split)
        if self.training and self.router_jitter:
            noise = torch.empty_like(rows).uniform_(1 - self.router_jitter, 1 + self.router_jitter)
            rows = rows * split.agree(noise)
        start = None if self.shared is None else side_stream.mark(self, rows)
        routed = router(rows, ids, mask)
        stats = router.stats(routed, mask) if return_stats or self.keep_stats else None
        if self.keep_stats:
            self._keep(stats)
        out = self._mix(rows, routed, router.batch_invariant, start)
        out = out if x.dim() == 2 else out.view(x.shape)
        return (out, stats) if return_stats else out

    def quantize(self, format: str, **options: Any) -> "MoELayer":
        """Quantise the routed experts in place, with `moe.quantize`'s formats and options."""
        self.experts.quantize(format, **options)
        return self

    def add_lora(self, rank: int, alpha: float, dtype: torch.dtype | None = None) -> "MoELayer":
        """Freeze the routed experts, and give both projections of each a low-rank adapter.

        A weight W then acts as W + alpha / rank * B A. B starts at zero. `dtype` is the adapters',
        if not the layer's.
        """
        self.experts.add_lora(rank, alpha, dtype or self.router.layer_dtype)
        peft_base.remember_trainable(self)
        late_adapters.watch(self)
        return self

    def merge_lora(self) -> "MoELayer":
        """Add the adapters into the weights, and remove them. Quantised weights become plain."""
        self.experts.merge_lora(self.router.layer_dtype)
        peft_base.forget(self)
        return self

    def warmup(self, max_tokens: int | None = None, training: bool = False) -> "MoELayer":
        """Compile every kernel that a call may need. Under autocast, call it under autocast.

        Args:
            max_tokens: The most tokens that a call will bring; None for any number.
            training: Also compile the kernels of the backward pass.
        """
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
            max_tokens *= self.split.token_group.size
        weight = self.experts.down
        if weight.is_meta:
            raise ValueError("the layer is on the meta device: give it weights before warmup()")
        if weight.is_cuda:
            compile_kernels(self, max_tokens=max_tokens, training=training)
        return self

    def update_selection_bias(
        self, rate: float = 1e-3, group: "ProcessGroup | DeviceMesh | None" = None
    ) -> None:
        """Move each expert's selection bias by `rate` towards an even load, as DeepSeek-V3 does.

        The load is that of all training passes since the last update, on all ranks of the
        data-parallel `group`.
        """
        if self.experts.lora_rank and self.router.selection_bias is not None:
            peft_base.remember(self.router, ["selection_bias"])
        self.router.update_selection_bias(rate, Group.of(group, "group"))

    def reset_parameters(self) -> None:
        for part in self._parts():
            part.reset_parameters()

    def state_dict(self, *args: Any, **keywords: Any) -> Any:
        state = super().state_dict(*args, **keywords)
        loaders.guard_loaders(state, prefix := keywords.get("prefix", ""))
        loaders.guard_from_pretrained(state, prefix)
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As for any module, but a state dict that is refused changes nothing."""
        self._strict = strict
        try:
            return super().load_state_dict(state_dict, strict, assign)
        finally:
            del self._strict

    def _parts(self) -> list[SplitModule]:
        parts = self.router, self.experts, self.shared, self.latent
        return [part for part in parts if part is not None]

    def _mix(
        self, x: Tensor, routed: RouterOutput, in_order: bool, start: torch.cuda.Event | None
    ) -> Tensor:
        tp, shared, latent = self.split.tp, self.shared, self.latent
        if latent is None:
            out = self._run_experts(x := tp.share(x), routed, in_order)
            if shared is not None:
                out = out + side_stream.run_from(start, shared, x)
            return tp.sum(out, in_order)
        out = tp.sum(self._run_experts(tp.share(latent(x)), routed, in_order), in_order)
        out = latent(out, True)
        if shared is None:
            return out
        return out + tp.sum(side_stream.run_from(start, shared, tp.share(x)), in_order)

    def _run_experts(self, x: Tensor, routed: RouterOutput, in_order: bool) -> Tensor:
        """This tensor-parallel rank's term of the routed experts' output."""
        ep, experts, weights = self.split.ep, self.experts, self.split.tp.share(routed.weights)
        if self.split.token_group.size > 1:
            count = self.num_experts // ep.size
            return dispatch_and_combine(experts, x, routed.ids, weights, ep, count, in_order)
        return ep.sum(experts(ep.share(x), routed.ids, ep.share(weights)), in_order)

    def _keep(self, stats: RouterStats | None) -> None:
        """A pass that checkpointing repeats is not kept: that would hold on to its activations."""
        if torch.compiler.is_compiling():
            if stats is not None and stats.z_loss.requires_grad:
                check_kept(stats.token_counts)
            self.stats = stats
        elif not in_backward():
            self.stats = stats
        elif stats and self.stats and stats.z_loss.requires_grad > self.stats.z_loss.requires_grad:
            raise RuntimeError(NO_GRADIENT)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"stats": None}  # An autograd graph cannot be copied.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        loaders.watch_broadcasts()

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        if (version := metadata.get("version", 1)) > self._version:
            raise ValueError(
                f"the state dict has version {version}, and this release reads up to "
                f"{self._version}: upgrade moe"
            )
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self._check_state(state, prefix)
        if f"{prefix}experts.lora_alpha" in state and not self.experts.lora_rank:
            late_adapters.watch(self)
        if metadata.get("assign_to_params_buffers"):
            found = (state.get(prefix + key) for key in ("experts.down", "router.weight"))
            down, router = (getattr(tensor, "dtype", None) for tensor in found)
            if down in PLAIN:
                self.router.layer_dtype = down
            elif router in PLAIN and router != self.router.logits_dtype:
                self.router.layer_dtype = router

    def _check_state(self, state: dict[str, Any], prefix: str) -> None:
        """Check every part before the first one loads. A wrapped part has keys of its own."""
        parts = {
            name: part for name, part in self.named_children() if isinstance(part, SplitModule)
        }
        keys = {
            key for n, part in parts.items() for key in part.check_state(state, f"{prefix}{n}.")
        }
        if self._strict and len(parts) == len(list(self.children())):
            given = state.keys() - {"router.weight_remainder"}
            keys |= saved_tensors(self).keys()  # A subclass may have some of its own.
            for kind, wrong in (("Missing", keys - given), ("Unexpected", given - keys)):
                if wrong:
                    raise RuntimeError(
                        f"{kind} key(s) in state_dict: {', '.join(sorted(wrong))}: {_KEYWORDS} and "
                        "adapters, or pass strict=False"
                    )
