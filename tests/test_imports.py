"""Imports run one way, as docs/architecture.md draws them, and private names have one home."""

import ast
import re
from functools import cache
from graphlib import TopologicalSorter

import pytest

from tests.support.paths import ROOT

# A part imports only from its left. Parts between two `<` do not import each other.
ORDER = {
    "moe": "torch_compat < activations formats < tiles distributed < runtime < inputs tables shards"
    " < reference kernels < ops < functional < hf < nn < integrations < __init__",
    "tuner": "__init__ errors < timing output < workload workers < config < peers < targets"
    " < tune bench serve calibrate < check < cli < __main__",
}
LEVELS = {
    (package, part): level
    for package, order in ORDER.items()
    for level, parts in enumerate(order.split("<"))
    for part in parts.split()
}
# What Triton documents. Gluon is not stable either, but only the Hopper kernels are written in it.
PUBLIC_TRITON = re.compile(
    r"triton(\.(jit|cdiv|next_power_of_2|constexpr_function|set_allocator|__version__|testing"
    r"|errors|language|tools\.tensor_descriptor|experimental\.gluon)(\.[a-zA-Z]\w*)*)?"
    r"|triton\.runtime\.driver(\.active\.utils\.get_device_properties)?"  # as in its tutorials
)
# A part of a dotted name that starts with an underscore. torch documents `_check`.
PRIVATE_TORCH = re.compile(r"\._(?!_\w+__\b|check$)")
# Private members of Triton's objects, which no import reveals.
PRIVATE_MEMBERS = {"_active", "_init_handles", "_do_compile", "_pack_args", "device_caches"}


@cache
def modules():
    """Every module's syntax tree, by dotted name. A package's name ends in `.__init__`."""
    paths = sorted(path for package in ORDER for path in (ROOT / package).rglob("*.py"))
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_bytes())
        for path in paths
    }


def executed(node, calls=True):
    """The nodes under `node`, without `if TYPE_CHECKING` blocks, or also without functions."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING":
            continue
        if calls or not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield child
            yield from executed(child, calls)


def imported(nodes):
    """(the name bound, the dotted name that it stands for, the dotted name imported)"""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield alias.asname or top, alias.name if alias.asname else top, alias.name
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"line {node.lineno}: use an absolute import"
            for alias in node.names:
                full = f"{node.module}.{alias.name}"
                yield alias.asname or alias.name, full, full


def own_imports(module, calls=True):
    """The project's modules that `module` imports."""
    for *_, name in imported(executed(modules()[module], calls)):
        if name.partition(".")[0] in ORDER:
            parent = name.rpartition(".")[0]
            homes = name, f"{name}.__init__", parent, f"{parent}.__init__"
            home = next((home for home in homes if home in modules()), None)
            assert home, f"{module} imports {name}, which does not exist"
            yield home


def part(module):
    return tuple(module.split(".")[:2])


def may_import(user, used):
    if user[0] != used[0]:
        return user[0] == "tuner"
    return user == used or LEVELS[used] < LEVELS[user]


def test_every_part_has_a_place_in_the_order():
    assert {part(module) for module in modules()} == set(LEVELS)


@pytest.mark.parametrize("package", ORDER)
def test_a_part_imports_only_from_its_left(package):
    wrong = {
        f"{module} imports {used}"
        for module in modules()
        if part(module)[0] == package
        for used in own_imports(module)
        if not may_import(part(module), part(used))
    }
    assert not wrong, "\n".join(sorted(wrong))


def test_no_modules_import_each_other_as_they_load():
    graph = {module: set(own_imports(module, calls=False)) - {module} for module in modules()}
    TopologicalSorter(graph).prepare()  # It raises with the cycle.


def names_from(package, tree):
    bindings = [found for found in imported(ast.walk(tree)) if found[2].split(".")[0] == package]
    meanings = {bound: meaning for bound, meaning, _ in bindings}
    used = {name for *_, name in bindings}
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    inner = {node.value for node in attributes}
    for node in attributes:
        first, _, rest = ast.unparse(node).partition(".")
        if node not in inner and first in meanings and re.fullmatch(r"[\w.]+", rest):
            used.add(f"{meanings[first]}.{rest}")
    return used


def tritons_private_names(tree):
    members = {getattr(node, "attr", None) for node in ast.walk(tree)} & PRIVATE_MEMBERS
    return {
        name for name in names_from("triton", tree) if not PUBLIC_TRITON.fullmatch(name)
    } | members


def torchs_private_names(tree):
    return set(filter(PRIVATE_TORCH.search, names_from("torch", tree)))


@pytest.mark.parametrize(
    ("source", "private"),
    [
        ("import triton.language as tl; tl.load(x).to(tl.float32)", set()),
        ("import triton; triton.runtime.driver.active", {"triton.runtime.driver.active"}),
        ("def f():\n from triton.runtime import jit", {"triton.runtime.jit"}),
        ("import triton.language as tl; tl.core._unwrap(x)", {"triton.language.core._unwrap"}),
        ("kernel._init_handles()", {"_init_handles"}),
        ("import torch; torch.__version__; torch._check(x)", set()),
        ("import torch; torch._C.Graph()", {"torch._C.Graph"}),
        ("from torch.utils import _pytree", {"torch.utils._pytree"}),
    ],
)
def test_a_private_name_is_recognised(source, private):
    tree = ast.parse(source)
    assert tritons_private_names(tree) | torchs_private_names(tree) == private


def test_only_torch_compat_uses_torchs_private_names():
    wrong = {
        f"{module} uses {name}: take it through moe.torch_compat"
        for module, tree in modules().items()
        if part(module)[0] == "moe" and module != "moe.torch_compat"
        for name in torchs_private_names(tree)
    }
    assert not wrong, "\n".join(sorted(wrong))


def test_only_the_runtime_uses_tritons_private_names():
    wrong = {
        f"{module} uses {name}"
        for module, tree in modules().items()
        if part(module) != ("moe", "runtime")
        for name in tritons_private_names(tree)
    }
    assert not wrong, "\n".join(sorted(wrong))
