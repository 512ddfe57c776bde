"""A replay hands the launcher in C what Triton's own wrappers would."""

import gc
import weakref
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
import torch
import triton
from triton.backends.nvidia import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from moe.runtime import recording, starter, tape
from moe.runtime.launch import launch
from moe.runtime.versions import LAUNCHER_IS_KNOWN, LAUNCHER_IS_SHARED
from tests.support.cases import HERE

pytestmark = pytest.mark.skipif(
    not LAUNCHER_IS_KNOWN, reason="this Triton's launcher is called through its wrappers"
)

STREAM, FUNCTION, PACKED = 7, 11, (4, 1, 0)
BLOCKS = [
    {"swizzle": 3, "elem_size": 2, "elem_type": 9, "block_size": [4, 16], "fp4_padded": False},
    {"swizzle": 1, "elem_size": 2, "elem_type": 6, "block_size": [2, 8], "fp4_padded": False},
]


def arguments(x, described):
    blocks = x[:, 16:], x
    if described:
        blocks = (
            TensorDescriptor.from_tensor(blocks[0], [4, 16]),
            TensorDescriptor.from_tensor(blocks[1], [2, 8], padding="nan"),
        )
    return blocks[0], (x, None), 3 * len(x), blocks[1]


def loaded(monkeypatch, in_c, described, blocks, scratch):
    """A binary with Triton's launcher around `in_c`."""
    kind = "tensordesc<bf16[4, 16]>" if described else "*bf16"
    signature = dict(enumerate([kind, ("*bf16", "constexpr"), "i32", kind, "constexpr"]))
    metadata = SimpleNamespace(
        target=SimpleNamespace(backend="cuda"),
        tensordesc_meta=blocks,
        global_scratch_size=scratch,
        global_scratch_align=1,
        profile_scratch_size=0,
        profile_scratch_align=1,
        launch_cooperative_grid=False,
        launch_pdl=True,
    )
    utils = SimpleNamespace(launch=in_c, build_signature_metadata=" ".join)
    if LAUNCHER_IS_SHARED:
        utils.fill_tma_descriptor_tiled = lambda *settings: settings
        monkeypatch.setattr(driver, "PyKernelArg", dict)
    else:
        utils.fill_tma_descriptor = lambda *settings: settings
        monkeypatch.setattr(driver, "library_dirs", list)
        monkeypatch.setattr(driver, "compile_module_from_src", lambda **_: utils)
    active = SimpleNamespace(utils=utils, get_current_stream=lambda device: STREAM)
    monkeypatch.setattr(triton.runtime.driver, "_active", active)
    monkeypatch.setattr(driver._allocation, "_allocator", Mock(get=lambda: lambda *sizes: sizes))
    for module in (recording, starter, tape):
        monkeypatch.setattr(module, "INTERPRETED", False)
    run = driver.CudaLauncher(SimpleNamespace(signature=signature), metadata)
    return MagicMock(run=run, metadata=metadata, function=FUNCTION, packed_metadata=PACKED)


def record(find_binary, described):
    def function(x):
        kernel = SimpleNamespace(run=lambda *_, **__: find_binary())
        launch(kernel, (len(x),), HERE, *arguments(x, described))
        return x

    def examples(tokens):
        return [torch.empty(tokens, 32, dtype=torch.bfloat16, device="meta")]

    return tape.Tape(function, examples, 6, stretch=True)


def as_c_reads(value):
    if hasattr(value, "data_ptr"):
        return value.data_ptr()
    return list(map(as_c_reads, value)) if isinstance(value, tuple | list) else value


@pytest.mark.parametrize(
    ("described", "blocks", "scratch", "direct"),
    [
        (False, None, 0, True),
        (True, BLOCKS, 0, True),
        (True, [], 0, False),
        (True, BLOCKS, 8, False),
    ],
    ids=["pointers", "descriptors", "no TMA", "scratch"],
)
def test_the_launcher_gets_the_same_arguments(monkeypatch, described, blocks, scratch, direct):
    in_c = Mock()
    binary = loaded(monkeypatch, in_c, described, blocks, scratch)
    assert (starter.starter(binary).start is in_c) == direct
    x = torch.empty(5, 32, dtype=torch.bfloat16)
    record(lambda: binary, described)([x], 5)
    handles = STREAM, FUNCTION, PACKED, None, None, None
    binary.run(5, 1, 1, *handles, *arguments(x, described), HERE.has_dependent_launch)
    ours, tritons = (as_c_reads(call.args) for call in in_c.call_args_list)
    assert ours == tritons


def test_a_renamed_member_leaves_tritons_wrappers_in_use(monkeypatch):
    binary = loaded(monkeypatch, Mock(), False, None, 0)
    del binary.run.launch_pdl
    assert starter.starter(binary).start is binary.run


def test_a_tape_keeps_its_binaries_loaded(monkeypatch):
    binary = loaded(monkeypatch, Mock(), False, None, 0)
    alive = weakref.ref(binary)
    recorded = record(alive, False)
    del binary
    gc.collect()
    assert alive() is not None
    del recorded
    gc.collect()
    assert alive() is None
