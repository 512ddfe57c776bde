"""Runs a server's own benchmark in a lasting worker, since its imports take longer than a round."""

import gc
import os
import runpy
import sys

from tuner.serve.engines import HOST


def run_module(module: str, words: list[str]) -> None:
    """Do what `python -m module words` does, in this process."""
    os.environ.update(bypassing_proxy())
    sys.argv = [module, *words]
    # A full collection over torch's and the server's modules takes over 100 ms, which a round would
    # count as the server's time. vLLM's benchmark freezes them itself, but SGLang's does not.
    gc.collect()
    gc.freeze()
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise RuntimeError(f"{module} exited with code {stop.code}") from None
    finally:
        sys.stdout.flush()


def bypassing_proxy() -> dict[str, str]:
    """Variables that keep HTTP clients from sending loopback requests to a proxy."""
    names = "no_proxy", "NO_PROXY"
    others = next(filter(None, map(os.environ.get, names)), "").split(",")
    hosts = ["*"] if others == ["*"] else dict.fromkeys(filter(None, [*others, HOST]))
    return dict.fromkeys(names, ",".join(hosts))
