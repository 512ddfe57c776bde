"""The entry point that every SGLang process calls, with or without our flag.

So it imports none of SGLang's layers, which take seconds, until a scheduler starts with the flag.

SGLang's quantisation methods refuse or ignore a name that is not built in. So our names resolve to
`auto`, under which a layer that we decline gets SGLang's own choice. The name itself stays in
`ServerArgs`, which keeps what the user gave apart from what SGLang resolves.
"""

import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from moe.integrations.serving import NAMES
from moe.integrations.sglang.hooks import unhooked
from moe.integrations.sglang.limits import options_refusal, say_declined

_FIELDS = ("moe_runner_backend", "speculative_moe_runner_backend")
_PUBLISH = "sglang.srt.runtime_context.publish"

Step = Callable[[Any], None]


@cache
def register() -> None:
    """Let `--moe-runner-backend` take our names."""
    from sglang.srt.arg_groups.choices import add_moe_runner_backend_choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    HookRegistry.register(_PUBLISH, _start_backend, HookType.AFTER)
    register_resolution_hook("validate_training_free_loop")(_report)  # The last step.
    for chooser in ("handle_model_specific_adjustments", "handle_moe_kernel_config"):
        register_resolution_hook(chooser)(_undo_choice)
    # These come last, so that SGLang refuses our names if anything above has failed.
    register_resolution_hook("validate_removed_options")(_resolve_names)  # The first step.
    add_moe_runner_backend_choices(NAMES)


def _named(server_args: Any) -> dict[str, str]:
    return {field: name for field in _FIELDS if (name := getattr(server_args, field)) in NAMES}


def _refusal(server_args: Any) -> str | None:
    from sglang.srt.arg_groups.model_override_base import resolving_view

    return options_refusal(resolving_view(server_args))


def _declare_auto(server_args: Any, *fields: str) -> None:
    from sglang.srt.arg_groups.overrides import declare_resolution

    declare_resolution(server_args, __name__, **dict.fromkeys(fields, "auto"))


def _resolve_names(server_args: Any, step: Step) -> None:
    if named := _named(server_args):
        if not hasattr(pkgutil.resolve_name(_PUBLISH), "__wrapped__"):
            raise RuntimeError(unhooked(_PUBLISH))
        _declare_auto(server_args, *named)
    step(server_args)


def _undo_choice(server_args: Any, step: Step) -> None:
    """These steps replace `auto` for some models, whose code would then expect that back end."""
    step(server_args)
    if server_args.moe_runner_backend in NAMES and not _refusal(server_args):
        _declare_auto(server_args, "moe_runner_backend")


def _report(server_args: Any, step: Step) -> None:
    step(server_args)
    if (named := _named(server_args)) and (reason := _refusal(server_args)):
        say_declined(next(iter(named.values())), reason)


def _start_backend(_: Any, server_args: Any, *, role: str, **options: Any) -> None:
    if role == "scheduler" and _named(server_args) and not _refusal(server_args):
        from moe.integrations.sglang.backend import install

        install()
