"""The private names of torch that this package uses, and what happens when a release drops one.

A missing name never stops the import. Its user takes a slower public way, or, where torch has
none, raises an error that names it. `tests/test_imports.py` keeps these names out of other files.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.module_tracker import ModuleTracker


def find(path: str) -> Any:
    """The object at "module:attribute", or None if this torch has none."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def require(path: str, feature: str) -> Any:
    """The object at "module:attribute". If it is gone, a function that raises when it is called."""
    found = find(path)
    return (lambda *args, **kwargs: _refuse(path, feature)) if found is None else found


def _member(owner: object, name: str, feature: str) -> Any:
    if name not in vars(owner):
        _refuse(f"{type(owner).__name__}.{name}", feature)
    return vars(owner)[name]


def _refuse(name: str, feature: str) -> NoReturn:
    raise RuntimeError(
        f"torch {torch.__version__} has no {name.replace(':', '.')}, which moe needs for "
        f"{feature}: upgrade moe-triton, or install an older torch"
    )


# Allocating, and calling an operator without the dispatcher


def _allocator(device: str) -> Callable[..., Tensor]:
    """(sizes, strides, dtype) -> a tensor on the current device. Inductor's skip the dispatcher."""
    return find(f"torch._C:_dynamo.guards._empty_strided_{device}") or (
        lambda sizes, strides, dtype: torch.empty_strided(
            sizes, strides, dtype=dtype, device=device
        )
    )


empty_on_cpu, empty_on_gpu = _allocator("cpu"), _allocator("cuda")
# None if it is gone. Launches are then not recorded.
TorchDispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode")


def _or_true(path: str) -> Callable[[], Any]:
    return find(path) or (lambda: True)


_dispatch_modes = _or_true("torch._C:_len_torch_dispatch_stack")
_function_modes = _or_true("torch._C:_is_torch_function_mode_enabled")
_transforms = _or_true("torch._C:_are_functorch_transforms_active")
_tracing = _or_true("torch._C:_is_tracing")
_profiling = _or_true("torch.autograd:_profiler_enabled")
_global_hooks = _or_true("torch.nn.modules.module:_has_any_global_hook")
_unwrap_if_dead = find("torch._C:_functorch.unwrap_if_dead")


def operators_are_watched() -> bool:
    """Whether a mode, a transform, a tracer or the profiler may be waiting to see an operator."""
    return bool(
        _dispatch_modes() or _function_modes() or _transforms() or _tracing() or _profiling()
    )


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook, its own or a global one, may run when the module is called."""
    own = (getattr(module, name, True) for name in ("_forward_pre_hooks", "_forward_hooks"))
    return bool(any(own) or _global_hooks())


def quick_apply(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, for calls outside `torch.func`'s transforms.

    The public one adds only what those need, and is slow over many arguments.
    """
    apply = getattr(super(torch.autograd.Function, function), "apply", None)
    if apply is None or (unwrap := _unwrap_if_dead) is None:
        return function.apply
    return lambda *args: apply(*[unwrap(arg) if type(arg) is Tensor else arg for arg in args])


# Which derivative is being taken


class _RefusedByTransforms(torch.autograd.Function):
    """`torch.func` raises for a function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _raises(function: Callable[..., Any], *args: Any) -> bool:
    try:
        function(*args)
    except RuntimeError:
        return True
    return False


_has_level = hasattr(forward_ad, "_current_level")
_interpreters = find("torch._C:_functorch.get_interpreter_stack")
_transforms_active = find("torch._C:_are_functorch_transforms_active") or (
    lambda: _raises(_RefusedByTransforms.apply)
)
# The older vmap, which `is_grads_batched=True` uses, makes tensors that have no storage.
is_batched: Callable[[Tensor], bool] = find("torch._C:_functorch.is_legacy_batchedtensor") or (
    lambda tensor: type(tensor) is Tensor and _raises(tensor.data_ptr)
)


def in_forward_mode() -> bool:
    if _has_level:
        return forward_ad._current_level >= 0
    zero = torch.zeros((), device="cpu")
    return not _raises(forward_ad.make_dual, zero, zero)


def in_transform(kind: str) -> bool:
    """Whether `torch.func`'s "Grad" or "Vmap" may be at work.

    Where the transforms cannot be told apart, as under `torch.compile`, any one counts.
    """
    if not _transforms_active():
        return False
    if _interpreters is None or torch.compiler.is_compiling():
        return True
    return any(level.key().name == kind for level in _interpreters())


# Activation checkpointing

_graph_task_id = find("torch._C:_current_graph_task_id")
_top_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks")
current_autograd_node = require(
    "torch._C:_current_autograd_node", "counting the experts' load under checkpointing"
)


def in_backward() -> bool:
    return ModuleTracker().is_bw if _graph_task_id is None else _graph_task_id() != -1


def has_saved_tensor_hooks() -> bool:
    if _top_hooks is not None:
        return _top_hooks(True) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("a hook is set"):
            return False
    except RuntimeError:
        return True


# torch's tools, where they offer no hook

SET_MODEL_BROADCAST = "torch.distributed.checkpoint.state_dict:_broadcast_state_dict"
GATHER_STATE_DICT = "torch.distributed.checkpoint.state_dict:_gather_state_dict"
TOTAL_NORM = "torch.nn.utils.clip_grad:_get_total_norm"
CLIP_WITH_NORM = "torch.nn.utils.clip_grad:_clip_grads_with_norm_"
UNSCALE_GRADIENTS = "torch.amp:GradScaler._unscale_grads_"
_STATE = "torch.distributed.checkpoint.state_dict:{}state_dict".format
# The public functions that would give wrong results without each, and the option that makes them.
_CALLERS: dict[str, tuple[list[str], str | None]] = {
    SET_MODEL_BROADCAST: ([_STATE("set_"), _STATE("set_model_")], "broadcast_from_rank0"),
    GATHER_STATE_DICT: (
        [_STATE("get_"), _STATE("get_model_"), _STATE("get_optimizer_")],
        "full_state_dict",
    ),
    TOTAL_NORM: (["torch.nn.utils:clip_grad_norm_"], None),
    UNSCALE_GRADIENTS: (["torch.amp:GradScaler.unscale_"], None),
    CLIP_WITH_NORM: ([], None),  # torch itself then raises for parameters on several meshes.
}


def intercept(path: str, wrapper: Callable[..., Any], feature: str) -> None:
    """Replace the function at "module:attribute" by one that calls `wrapper(function, ...)`.

    If a private one is gone, its public callers raise instead. If a public one is, this raises.
    """
    if (function := find(path)) is None:
        callers, option = _CALLERS.get(path) or _refuse(path, feature)

        def refuse(caller: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
            if option is None or getattr(keywords.get("options"), option, False):
                _refuse(path, feature)
            return caller(*args, **keywords)

        for caller in callers:
            intercept(caller, refuse, feature)
        return

    @functools.wraps(function)
    def intercepted(*args: Any, **keywords: Any) -> Any:
        return wrapper(function, *args, **keywords)

    module, _, attribute = path.partition(":")
    owner, _, name = attribute.rpartition(".")
    setattr(find(f"{module}:{owner}"), name, intercepted)
    for importer in list(sys.modules.values()):  # These have already imported it by its name.
        if type(importer) is ModuleType and vars(importer).get(name) is function:
            setattr(importer, name, intercepted)


def write_count(tensor: Tensor) -> int | None:
    """How often the tensor has been changed in place; None if torch does not count that."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


# Split layers

_SPLIT = "split layers"
make_wrapper_subclass = require("torch:Tensor._make_wrapper_subclass", _SPLIT)
resolve_process_group = require("torch.distributed.distributed_c10d:_resolve_process_group", _SPLIT)
# The functional collectives take a group by its name, and `torch.compile` can trace them.
all_gather = require("torch:ops._c10d_functional.all_gather_into_tensor", _SPLIT)
all_reduce = require("torch:ops._c10d_functional.all_reduce", _SPLIT)
all_to_all = require("torch:ops._c10d_functional.all_to_all_single", _SPLIT)
broadcast = require("torch:ops._c10d_functional.broadcast", _SPLIT)
wait_tensor = require("torch:ops._c10d_functional.wait_tensor", _SPLIT)


def is_sharded_alone(module: torch.nn.Module) -> bool:
    """Whether `fully_shard` was called on this very module; False if torch does not tell."""
    state_of = find("torch.distributed._composable_state:_get_module_state")
    return state_of is not None and state_of(module) is not None


def group_of_deepspeed() -> Any:
    """The ranks over which DeepSpeed copies parameters; None for all, or if it does not tell."""
    if "deepspeed" not in sys.modules:
        return None
    group_of = find("deepspeed.utils.groups:_get_sequence_data_parallel_group")
    return group_of and group_of()


def ignored_by_ddp(model: torch.nn.Module) -> set[str]:
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def ignore_in_ddp(model: Any, names: set[str]) -> None:
    """If DDP stops reading this, it takes the split tensors, and the check on it refuses that."""
    model._ddp_params_and_buffers_to_ignore = names


def delayed_by_ddp(wrapper: Any) -> list[Tensor]:
    """The parameters that DDP reduces although it lists them as ignored."""
    return _member(wrapper, "_delay_all_reduce_params", "checking DDP around a split layer")


def ignored_by_fsdp1(wrapper: Any) -> tuple[set[torch.nn.Module], set[Tensor]]:
    """Its ignored modules and parameters. Without them, the check on it only refuses more."""
    own = vars(wrapper)
    return set(own.get("_ignored_modules", ())), set(own.get("_ignored_params", ()))


def groups_of_fsdp1(wrapper: Any) -> list[Any]:
    """The process groups over which it shards or copies its tensors."""
    if "HYBRID" not in wrapper.sharding_strategy.name:
        return [wrapper.process_group]
    copies = _member(wrapper, "_inter_node_pg", "checking hybrid FSDP around a split layer")
    return [wrapper.process_group, copies]
