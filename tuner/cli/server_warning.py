"""From the name of a file that a server did not find, to the overrides that write it."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, product
from typing import Any

import torch

from moe.hf.config.keywords import read_sizes
from moe.tables.server_names import DTYPES, NAME, SERVERS, SGLANG, Server, with_shared_expert
from moe.tiles.shape import Shape
from tuner.config.compose import model_fields
from tuner.config.job import split_shape
from tuner.config.presets import presets
from tuner.errors import TunerError

_MOST_GUESSED_RANKS = 256
# These mark the text before a name as one server's, the surest first. A user's own folders may be
# named after either server.
_SIGNS = (
    ("sglang", re.compile(r"MoE kernel config")),
    ("vllm", re.compile(r"vllm/model_executor/")),
    ("sglang", re.compile(r"-packages/sglang/")),
    ("vllm", re.compile(r"default MoE config")),
    ("sglang", re.compile(r"configs/triton_\d")),
)


def overrides_for(text: str, given: Mapping[str, str]) -> dict[str, str]:
    """The one job that writes the file named in `text`. `given` narrows the choice."""
    files = _files(text)
    if not files or any(name["backend"] for name, _ in files):
        raise TunerError("that is not the whole name of a Triton kernel's file: paste it in quotes")
    if len(files) > 1:
        names = (
            shlex.quote(name[0]) + f" target={server}" * bool(server) for name, server in files
        )
        raise TunerError(
            f"that names {len(files)} files; run the tuner once with each of: "
            + " | ".join(islice(names, 8))
        )
    ((name, server),) = files
    if (name["dtype"] or "") not in DTYPES.values():
        known = ", ".join(dict.fromkeys(filter(None, DTYPES.values())))
        raise TunerError(
            f"dtype={name['dtype']} in that name has no format here: only {known} can be tuned"
        )
    server = given["target"] if given.get("target") in SERVERS else server
    packages = [server] if server else sorted(SERVERS, key=lambda each: each not in text)
    for package in packages:  # A name that both servers could ask for is taken as vLLM's.
        if found := _likeliest(list(_jobs(name, SERVERS[package], given)), given):
            break
    else:
        raise TunerError(
            f"no known model splits into {name[0]}. The name lacks the hidden size and top-k: add "
            "hf_model=PATH, or check the model and dtype that you gave"
        )
    if len(found) > 1:
        commands = (" ".join(f"{key}={value}" for key, value in job.items()) for job in found)
        raise TunerError(
            "several models have that name; add model=, or run one of: " + " | ".join(commands)
        )
    if "hw" not in found[0] and "hw" not in given:
        raise TunerError(
            f"{name['device']} is neither in this machine nor listed in conf/hw: run this where "
            "that GPU is, or add hw= to tune for another"
        )
    return found[0]


def _files(text: str) -> list[tuple[re.Match[str], str | None]]:
    """The distinct files that `text` names, each with its server if the text shows which."""
    found: dict[str, dict[str | None, re.Match[str]]] = {}
    end = 0
    for name in NAME.finditer(text):
        before, end = text[end : name.start()], name.end()
        server = next((server for server, sign in _SIGNS if sign.search(before)), None)
        server = "sglang" if name["space"] or name["per_channel"] else server
        found.setdefault(name[0].replace("_down.json", ".json"), {}).setdefault(server, name)
    return [
        (name, server)
        for mentions in found.values()
        for server, name in mentions.items()
        if server or len(mentions) == 1
    ]


def _likeliest(jobs: list[dict[str, str]], given: Mapping[str, str]) -> list[dict[str, str]]:
    """Almost any name fits some split of a large preset, so the usual splits are preferred."""

    def ranks(job: dict[str, str]) -> int:
        return int(job.get("tp", 1)) * int(job.get("ep", 1))

    guessed = [job for job in jobs if "model" in job and "model" not in given]
    jobs = [job for job in jobs if job not in guessed or ranks(job) <= _MOST_GUESSED_RANKS]
    return [job for job in jobs if ranks(job).bit_count() == 1] or jobs


def _jobs(
    name: re.Match[str], server: Server, given: Mapping[str, str]
) -> Iterator[dict[str, str]]:
    wanted = name[0].replace("_down.json", ".json")
    formats = [given["dtype"]] if given.get("dtype") in DTYPES else list(DTYPES)
    for model, layer in _models(given):
        for (tp, ep, fused), format in product(_splits(name, server, layer), formats):
            with suppress(ValueError):
                shape = split_shape(layer, format, tp, ep)
                shape = with_shared_expert(shape) if fused else shape
                if server.file_name(shape, name["device"]) == wanted:
                    job = model | {key: str(n) for key, n in (("tp", tp), ("ep", ep)) if n > 1}
                    job |= {"dtype": format, **_hardware(server, shape, wanted)}
                    job["target"] = server.package
                    if server is SGLANG and layer.get("shared_intermediate_size"):
                        job["server.fused_shared_expert"] = str(fused).lower()
                    yield job
                    break  # Of the formats that share a name, the first is the likeliest.


def _models(given: Mapping[str, str]) -> Iterator[tuple[dict[str, str], dict[str, Any]]]:
    changes = model_fields([f"{k}={v}" for k, v in given.items() if k.startswith("model.")])
    if "hf_model" in given:
        try:
            # Any model may have a shared expert, which only the name can reveal here.
            yield {}, read_sizes(given["hf_model"], **changes) | {"shared_intermediate_size": -1}
        except (ValueError, ImportError, OSError) as error:
            raise TunerError(f"hf_model={given['hf_model']}: {error}") from None
    elif changes and "model" not in given:
        yield {}, changes
    else:
        for model, layer in presets("model").items():
            if given.get("model", model) == model:
                yield {"model": model}, layer | changes


def _splits(
    name: re.Match[str], server: Server, layer: Mapping[str, Any]
) -> Iterator[tuple[int, int, bool]]:
    """Each (tp, ep, whether a shared expert is counted) that could give the name's E and N."""
    sglang, inner = server is SGLANG, layer.get("intermediate_size") or 0
    size = int(name["size"]) * (2 if sglang and name["dtype"] == DTYPES["int4"] else 1)
    may_fuse = sglang and layer.get("shared_intermediate_size") in (inner, -1)
    for fused in (False, True)[: 1 + may_fuse]:
        routed = int(name["experts"]) - fused
        if size > 0 and routed > 0:
            tp, ep = inner // size, (layer.get("num_experts") or 0) // routed
            if sglang or 1 in (tp, ep):  # vLLM splits the experts or their width, never both.
                yield tp, ep, fused


def _hardware(server: Server, shape: Shape, wanted: str) -> dict[str, str]:
    """The GPU present if it is the name's, so that the job measures; else the listed one."""
    if (
        torch.cuda.is_available()
        and server.file_name(shape, torch.cuda.get_device_name()) == wanted
    ):
        return {"hw": "auto"}
    for hw, fields in presets("hw").items():
        if (device := fields.get("name")) and server.file_name(shape, device) == wanted:
            return {"hw": hw}
    return {}
