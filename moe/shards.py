"""Saved state dicts of split layers name `_rebuild` by this path."""

from moe.distributed.shards import _rebuild

__all__ = ["_rebuild"]
