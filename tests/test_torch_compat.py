"""A torch that has renamed its private names gives the same answers, or an error that names one."""

import pkgutil
import runpy
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.autograd import forward_ad

from moe import torch_compat
from tests.support.processes import run_python

SCRIPT = """
import pkgutil, warnings, torch
pkgutil.resolve_name = lambda name: getattr(object, name)
import moe
from tests.support.cases import check_training, make_case
with warnings.catch_warnings(record=True) as caught:
    check_training(make_case("cpu", 3).trainable())
    moe.MoELayer(32, 16, 4, 2)(torch.ones(2, 32)).sum().backward()
print(*[warning.message for warning in caught])
"""


@pytest.fixture(scope="module")
def renamed():
    """The module as it loads when none of the names is found."""
    with patch.object(pkgutil, "resolve_name", side_effect=AttributeError):
        names = runpy.run_path(torch_compat.__file__)
    names["in_forward_mode"].__globals__["_has_level"] = False
    return SimpleNamespace(**names)


def answers(compat):
    """What the module says in each situation that it has to recognise."""
    seen = []

    def look(tensor):
        transformed = compat.in_transform("Grad") or compat.in_transform("Vmap")
        if transformed:
            seen.append("transformed")
        else:
            checks = compat.in_forward_mode, compat.in_backward, compat.has_saved_tensor_hooks
            seen.append((*(check() for check in checks), compat.is_batched(tensor)))
        return tensor * 2

    x, hooks = torch.ones(2, requires_grad=True), torch.autograd.graph.saved_tensors_hooks(id, id)
    for context in (nullcontext(), forward_ad.dual_level(), hooks):
        with context:
            look(x)
    torch.vmap(look)(x)
    torch.func.grad(look)(x[0])
    (y := x * 2).register_hook(look)
    torch.autograd.grad(y, x, x, retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    return seen


def test_this_torch_has_every_name():
    """If this fails, users get a slower path or a refusal: look for the name's successor."""
    missing, resolve = [], pkgutil.resolve_name

    def noting(name):
        missing.append(name)
        return resolve(name), missing.pop()

    with patch.object(pkgutil, "resolve_name", lambda name: noting(name)[0]):
        runpy.run_path(torch_compat.__file__)
    assert missing == []


def test_the_fallbacks_recognise_the_same_situations(renamed):
    expected = answers(torch_compat)
    assert len(set(expected)) == 6
    assert answers(renamed) == expected


def test_an_operator_then_always_goes_through_the_dispatcher(renamed):
    assert renamed.operators_are_watched() and not torch_compat.operators_are_watched()


def test_the_fallback_allocates_the_same_layout(renamed):
    tensor = renamed.empty_on_cpu((2, 3), (1, 2), torch.int16)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == ((2, 3), (1, 2), torch.int16)


def test_a_name_with_no_fallback_is_refused_where_it_is_used(renamed):
    with pytest.raises(RuntimeError, match=r"_c10d_functional\.all_reduce.*split layers.*upgrade"):
        renamed.all_reduce(torch.ones(1), "sum", "group")
    with pytest.raises(RuntimeError, match=r"_delay_all_reduce_params.*DDP"):
        renamed.delayed_by_ddp(torch.nn.Identity())


def test_the_package_imports_and_trains_without_any_of_them():
    assert "launching directly" in run_python("-c", SCRIPT, TRITON_INTERPRET=1)


@pytest.mark.parametrize("private", torch_compat._CALLERS)
def test_a_tool_whose_private_part_is_gone_refuses(private, monkeypatch):
    """The tools are stand-ins, since intercepting the real ones cannot be undone."""
    callers, option = torch_compat._CALLERS[private]
    assert all(map(torch_compat.find, (private, *callers)))
    tools = SimpleNamespace(public=lambda options=None: "ran")
    monkeypatch.setattr(torch, "tools", tools, raising=False)
    monkeypatch.setitem(
        torch_compat._CALLERS, "torch:tools._gone", (["torch:tools.public"], option)
    )
    torch_compat.intercept("torch:tools._gone", None, "split layers")
    with pytest.raises(RuntimeError, match=r"_gone.*split layers.*upgrade"):
        tools.public(options=option and SimpleNamespace(**{option: True}))
    assert option is None or tools.public() == "ran"
