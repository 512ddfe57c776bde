"""Random matrices as each quantiser writes them, with the values that they stand for.

Each writer takes (rows, depth) and returns the tensors by the end of their names, and the fp32
matrix. None uses the package's own packing.
"""

from functools import partial

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def pack(codes, dim, bits=4, order=None):
    """Into int32 along `dim`. Field n of a word holds code `order[n]` of its run."""
    runs = codes.long().movedim(dim, -1).unflatten(-1, (-1, 32 // bits))
    fields = enumerate(order or range(32 // bits))
    return sum(runs[..., code] << bits * field for field, code in fields).int().movedim(-1, dim)


def _scales(rows, depth, block, dtype):
    """A different scale for each block, and their value at each weight."""
    height, width = block[0] or rows, block[1] or depth
    scales = (0.01 + 0.02 * torch.rand(-(-rows // height), -(-depth // width))).to(dtype)
    return scales, _spread(scales, rows, depth, height, width)


def _spread(grid, rows, depth, height, width):
    return grid.float()[torch.arange(rows) // height][:, torch.arange(depth) // width]


def fp8(rows, depth, block, name="weight_scale", static=False, dtype=torch.float32):
    values = (4 * torch.randn(rows, depth)).to(torch.float8_e4m3fn)
    scales, spread = _scales(rows, depth, block, dtype)
    tensors = {"weight": values, name: scales.reshape(()) if block == (0, 0) else scales}
    if static:
        tensors["input_scale"] = 0.02 + 0.02 * torch.rand(())
    return tensors, values.float() * spread


def int8(rows, depth, group, packed):
    values = torch.randint(-128, 128, (rows, depth), dtype=torch.int8)
    scales, spread = _scales(rows, depth, (1, group), torch.bfloat16)
    stored = {"weight_packed": pack(values.long() + 128, 1, 8)} if packed else {"weight": values}
    return stored | {"weight_scale": scales / 16}, values * spread / 16


def _int4(rows, depth, group, symmetric, dtype):
    codes = torch.randint(16, (rows, depth))
    scales, spread = _scales(rows, depth, (1, group), dtype)
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(16, scales.shape)
    return codes, scales, zeros, (codes - _spread(zeros, rows, depth, 1, group or depth)) * spread


def packed_int4(rows, depth, group, symmetric):
    codes, scales, zeros, matrix = _int4(rows, depth, group, symmetric, torch.bfloat16)
    tensors = {"weight_packed": pack(codes, 1), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor([rows, depth])
    return tensors if symmetric else tensors | {"weight_zero_point": pack(zeros, 0)}, matrix


def awq(rows, depth, group):
    codes, scales, zeros, matrix = _int4(rows, depth, group, False, torch.float16)
    qweight, qzeros = (pack(t.T, 1, order=[0, 2, 4, 6, 1, 3, 5, 7]) for t in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, matrix


def gptq(rows, depth, group, symmetric, offset=1):
    codes, scales, zeros, matrix = _int4(rows, depth, group, symmetric, torch.float16)
    # GPTQModel's first layout subtracts from whole words.
    tensors = {"qweight": pack(codes.T, 0), "qzeros": pack(zeros.T, 1) - offset * 0x11111111}
    order = torch.arange(depth, dtype=torch.int32) // (group or depth)
    return tensors | {"scales": scales.T, "g_idx": order, "bias": torch.zeros(rows).half()}, matrix


def mxfp4(rows, depth):
    codes, exponents = (
        torch.randint(16, (rows, depth)),
        torch.randint(120, 124, (rows, depth // 32)),
    )
    blocks = (codes[:, ::2] + 16 * codes[:, 1::2]).view(rows, -1, 16)
    matrix = torch.cat([E2M1, -E2M1])[codes] * _spread(2.0 ** (exponents - 127), rows, depth, 1, 32)
    return {"blocks": blocks.byte(), "scales": exponents.byte()}, matrix


def fp4(rows, depth, names=("weight", "scale"), dtypes=(torch.int8, torch.float8_e8m0fnu)):
    """MXFP4 in rows, by default as DeepSeek-V4 has it."""
    parts, matrix = mxfp4(rows, depth)
    tensors = parts["blocks"].flatten(1).view(dtypes[0]), parts["scales"].view(dtypes[1])
    return dict(zip(names, tensors, strict=True)), matrix


def fp8_exponents(rows, depth, block, name="weight_scale_inv"):
    values = (4 * torch.randn(rows, depth)).to(torch.float8_e4m3fn)
    exponents = torch.randint(119, 123, (-(-rows // block[0]), -(-depth // block[1])))
    spread = _spread(2.0 ** (exponents - 127), rows, depth, *block)
    return {"weight": values, name: exponents.byte()}, values.float() * spread


def nvfp4(rows, depth, divides=False):
    codes, overall = torch.randint(16, (rows, depth)), 2.0 ** -torch.randint(10, 15, ())
    scales = (8 + 100 * torch.rand(rows, depth // 16)).to(torch.float8_e4m3fn)
    matrix = torch.cat([E2M1, -E2M1])[codes] * _spread(scales, rows, depth, 1, 16) * overall
    values, one = (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), torch.ones(1)
    tensors = {"weight": values, "weight_scale_2": overall, "input_scale": one[0]}
    if divides:
        tensors = {"weight_packed": values, "weight_global_scale": one / overall}
        tensors["input_global_scale"] = one
    return tensors | {"weight_scale": scales}, matrix


def compressed(kind, bits, strategy, inputs=None, format="pack-quantized", **weights):
    weights |= {"type": kind, "num_bits": bits, "strategy": strategy}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


def _compressed_fp8(strategy, dynamic=True, **weights):
    inputs = {"type": "float", "num_bits": 8, "dynamic": dynamic}
    return compressed("float", 8, strategy, inputs, "float-quantized", **weights)


_STATIC = partial(fp8, block=(0, 0), static=True)
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False}

# By name: the format in memory, the quantization_config and the writer.
SCHEMES = {
    "fp8 blocks": (
        "fp8",
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        partial(fp8, block=(128, 128), name="weight_scale_inv"),
    ),
    "compressed fp8 blocks": (
        "fp8",
        _compressed_fp8("block", block_structure=[64, 128]),
        partial(fp8, block=(64, 128), dtype=torch.bfloat16),
    ),
    "compressed fp8 channels": (
        "fp8_channel",
        _compressed_fp8("channel"),
        partial(fp8, block=(1, 0), dtype=torch.bfloat16),
    ),
    "fp8 blocks with exponents": (
        "fp8",
        {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]},
        partial(fp8_exponents, block=(128, 128)),
    ),
    "mxfp8": (
        "mxfp8",
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        partial(fp8_exponents, block=(1, 32)),
    ),
    "modelopt mxfp8": (
        "mxfp8",
        {"quant_method": "modelopt", "quant_algo": "MXFP8"},
        partial(fp8_exponents, block=(1, 32), name="weight_scale"),
    ),
    "modelopt nvfp4": ("nvfp4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4),
    "compressed nvfp4": (
        "nvfp4",
        compressed("float", 4, "tensor_group", format="nvfp4-pack-quantized", group_size=16),
        partial(nvfp4, divides=True),
    ),
    "compressed mxfp4": (
        "mxfp4",
        compressed("float", 4, "group", format="mxfp4-pack-quantized", group_size=32),
        partial(fp4, names=("weight_packed", "weight_scale"), dtypes=(torch.uint8,) * 2),
    ),
    "deepseek fp4": (
        "mxfp4",
        {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"},
        fp4,
    ),
    "fbgemm": ("fp8_channel", {"quant_method": "fbgemm_fp8"}, partial(fp8, block=(1, 0))),
    "fp8 dynamic": ("fp8_tensor", {"quant_method": "fp8"}, partial(fp8, block=(0, 0))),
    "fp8 static": ("fp8_tensor", {"quant_method": "fp8", "activation_scheme": "static"}, _STATIC),
    "compressed fp8 static": ("fp8_tensor", _compressed_fp8("tensor", dynamic=False), _STATIC),
    "modelopt static": ("fp8_tensor", {"quant_method": "modelopt", "quant_algo": "FP8"}, _STATIC),
    "int8 channels": (
        "int8",
        compressed("int", 8, "channel", format="int-quantized"),
        partial(int8, group=0, packed=False),
    ),
    "int8 packed": (
        "int8",
        compressed("int", 8, "group", group_size=64),
        partial(int8, group=64, packed=True),
    ),
    "int4 symmetric": (
        "int4",
        compressed("int", 4, "group", group_size=32, symmetric=True, actorder="weight"),
        partial(packed_int4, group=32, symmetric=True),
    ),
    "int4 with zeros": (
        "int4",
        compressed("int", 4, "group", group_size=64, symmetric=False),
        partial(packed_int4, group=64, symmetric=False),
    ),
    "awq": (
        "int4",
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"},
        partial(awq, group=64),
    ),
    "gptq": ("int4", _GPTQ, partial(gptq, group=32, symmetric=True)),
    "gptq with zeros": ("int4", _GPTQ, partial(gptq, group=32, symmetric=False)),
    "gptq v2 rows": (
        "int4",
        _GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1},
        partial(gptq, group=0, symmetric=False, offset=0),
    ),
}
