"""The entry point that every vLLM process calls, with or without our flag.

So it imports none of vLLM's layers, and its hooks pass on every call that does not name us.
"""

import functools
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from moe.integrations.serving import NAMES
from moe.integrations.vllm.interface import LAYERS, load_backend, moved

_log = logging.getLogger("vllm.moe")


@functools.cache
def register() -> None:
    """Let `--moe-backend` take our names."""
    from vllm.platforms.interface import Platform

    if (listed := getattr(Platform, "get_moe_backends", None)) is None:
        _log.warning("%s", moved("it has no Platform.get_moe_backends"))
        return
    Platform.get_moe_backends = classmethod(lambda cls: _Backends(listed.__func__(cls)))
    if LAYERS in sys.modules:
        _hook_layers(sys.modules[LAYERS])
    else:
        sys.meta_path.insert(0, _HookOnImport())


class _Backends(Mapping[str, Any]):
    """The platform's back ends, and ours for those who ask by name.

    Under `auto`, vLLM tries all `items()` before its own kernels, and warns if they decline.
    """

    def __init__(self, others: Mapping[str, Any]) -> None:
        self._others = others

    def __getitem__(self, name: str) -> Any:
        return load_backend().MoeExperts if name in NAMES else self._others[name]

    def __contains__(self, name: object) -> bool:
        """The front end asks this as it checks the arguments, and need not import any layers."""
        return name in NAMES or name in self._others

    def __iter__(self) -> Iterator[str]:
        return iter((*self._others, *NAMES))

    def __len__(self) -> int:
        return len(self._others) + len(NAMES)

    def items(self) -> Any:
        return self._others.items()


class _HookOnImport:
    """A worker gets its config after its plugins, so it cannot know yet whether it needs us."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != LAYERS or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_hook(module: ModuleType) -> None:
            execute(module)
            _hook_layers(module)

        loader.exec_module = execute_and_hook
        return spec


def _hook_layers(layers: ModuleType) -> None:
    """`register_oot` would replace the class without the flag too, and serves only one plugin."""
    try:
        routed = layers.RoutedExperts
        choose, initialize = routed._get_quant_method, routed.__init__
    except AttributeError as error:
        _log.warning("%s", moved(str(error)))
        return

    @functools.wraps(choose)
    def choose_method(*args: Any, **keywords: Any) -> Any:
        build = functools.partial(choose, *args, **keywords)
        config = _config_naming_us(*args, *keywords.values())
        return build() if config is None else load_backend().ours_or_vllms(build, config)

    @functools.wraps(initialize)
    def initialize_layer(layer: Any, *args: Any, **keywords: Any) -> None:
        config = _config_naming_us(*args, *keywords.values())
        if config and type(layer)._get_quant_method is not routed._get_quant_method:
            reason = f"{type(layer).__name__} picks kernels of its own"
            load_backend().say_declined(config.moe_backend, reason)
            config.moe_backend = "auto"
        initialize(layer, *args, **keywords)

    routed._get_quant_method, routed.__init__ = choose_method, initialize_layer


def _config_naming_us(*arguments: Any) -> Any:
    return next((it for it in arguments if getattr(it, "moe_backend", None) in NAMES), None)
