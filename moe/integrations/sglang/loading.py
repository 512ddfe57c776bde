"""Has SGLang's own method create a layer's parameters, so that its loaders fill them as usual."""

import functools
import math
from collections.abc import Callable
from typing import Any

import msgspec
from sglang.srt.layers.moe.utils import MoeRunnerBackend, current_moe_backends
from sglang.srt.layers.quantization.compressed_tensors import schemes as compressed
from sglang.srt.layers.quantization.moe_wna16 import MoeWNA16Config, MoeWNA16Method
from sglang.srt.runtime_context import get_model
from torch import Tensor

from moe.formats.weight import repeat_scales
from moe.integrations.serving.layout import padded_intermediate
from moe.integrations.sglang.stored import Stored

Loader = Callable[..., None]


def plain_layout(method: Any, layer: Any) -> Any:
    """`method`, or another of SGLang's that loads the same checkpoint as our kernels need it."""
    kind = type(method).__name__
    if kind == "ModelOptNvFp4FusedMoEMethod":  # For Blackwell it pads, and loads up before gate.
        marlin = MoeRunnerBackend.MARLIN
        backends = msgspec.structs.replace(current_moe_backends(), runner_backend=marlin)
        with get_model().override(moe_backends=backends):
            return type(method)(method.quant_config)
    if type(layer.scheme) is compressed.CompressedTensorsW4A4Nvfp4MoE:  # So does this one.
        layer.scheme = compressed.CompressedTensorsW4A16Nvfp4MoE(has_input_global_scale=True)
    if kind == "GPTQMarlinMoEMethod" and _cuts(layer, method.quant_config.group_size):
        return MoeWNA16Method(MoeWNA16Config.from_config(method.quant_config.full_config))
    return method


def create_parameters(method: Any, layer: Any, stored: Stored, **arguments: Any) -> None:
    """`method.create_weights(layer, **arguments)`, mended where it would not suit the kernels."""
    arguments |= stored.options
    kind = type(layer.scheme or method).__name__
    if stored.transposed and stored.zeros:
        arguments["weight_loader"] = _changing(arguments["weight_loader"], _transpose_zeros)
    # SGLang's other methods repeat the scales of a cut block themselves.
    if kind == "CompressedTensorsW8A8Fp8MoE" and any(_cuts(layer, side) for side in stored.block):
        _create_finer_blocks(method, layer, stored, arguments)
    elif kind.startswith("CompressedTensorsW") and _cuts(layer, stored.block[1]):
        _create_finer_groups(method, layer, stored, arguments)
    else:
        method.create_weights(layer=layer, **arguments)
    if kind == "Mxfp4MoEMethod":
        _trim_padding(layer)


def _cuts(layer: Any, side: int) -> bool:
    return side > 1 and layer.intermediate_size_per_partition % side != 0


def _changing(load: Loader, change: Callable[[Tensor, str, str], Tensor]) -> Loader:
    """`load`, with each of the checkpoint's tensors passed through `change` first."""

    @functools.wraps(load)
    def changed(
        param: Any, loaded_weight: Tensor, weight_name: str, shard_id: str, *rest: Any, **more: Any
    ) -> None:
        loaded_weight = change(loaded_weight, weight_name, shard_id)
        load(param, loaded_weight, weight_name, shard_id, *rest, **more)

    return changed


def _transpose_zeros(tensor: Tensor, name: str, shard: str) -> Tensor:
    """SGLang 1.0.1 makes room for transposed zero points, but transposes only the other tensors."""
    return tensor.mT if "zero_point" in name else tensor


def _create_finer_blocks(method: Any, layer: Any, stored: Stored, arguments: Any) -> None:
    """Only the side along the intermediate size gets finer: gate's and up's rows, and down's K."""
    rows, depth = stored.block
    finer = math.gcd(rows, depth, layer.intermediate_size_per_partition)
    whole = layer.intermediate_size_per_partition * layer.moe_tp_size

    def repeat(tensor: Tensor, name: str, shard: str) -> Tensor:
        if "weight_scale" not in name:
            return tensor
        side, dim = (depth, -1) if shard == "w2" else (rows, -2)
        return repeat_scales(tensor, dim, whole, side, finer)

    layer.scheme.weight_block_size = [finer, finer]
    load = _changing(arguments["weight_loader"], repeat)
    method.create_weights(layer=layer, **arguments | {"weight_loader": load})
    _narrow(layer.w13_weight_scale, 2, -(-layer.hidden_size // depth))
    _narrow(layer.w2_weight_scale, 1, -(-layer.hidden_size // rows))


def _create_finer_groups(method: Any, layer: Any, stored: Stored, arguments: Any) -> None:
    """Only down's groups run along the intermediate size."""
    group = stored.block[1]
    finer = math.gcd(group, layer.intermediate_size_per_partition)

    def repeat(tensor: Tensor, name: str, shard: str) -> Tensor:
        by_group = shard == "w2" and ("weight_scale" in name or "zero_point" in name)
        return tensor.repeat_interleave(group // finer, -1) if by_group else tensor

    layer.scheme.group_size = finer
    load = _changing(arguments["weight_loader"], repeat)
    method.create_weights(layer=layer, **arguments | {"weight_loader": load})
    for name in filter(None, (stored.scales, stored.zeros)):
        parameter = getattr(layer, f"w13_{name}")
        _narrow(parameter, 1 if stored.transposed else 2, layer.hidden_size // group)


def _trim_padding(layer: Any) -> None:
    """SGLang pads mxfp4 for its own kernels. Ours need less, and the tables are named for that."""
    size = padded_intermediate("mxfp4", layer.intermediate_size_per_partition)
    padded = 2 * layer.w2_weight.shape[2]
    for name, parameter in layer.named_parameters(recurse=False):
        if name != "w2_weight_bias":
            dim = 1 if name.startswith("w13") else 2
            _narrow(parameter, dim, parameter.shape[dim] * min(size, padded) // padded)


def _narrow(parameter: Any, dim: int, length: int) -> None:
    parameter.data = parameter.data.narrow(dim, 0, length).contiguous()
