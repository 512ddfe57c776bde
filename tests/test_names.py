"""A class's name means one thing in the whole project, so that a search for it finds that one."""

import ast
from collections import defaultdict

from tests.test_imports import modules


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, tree in modules().items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)
    assert not {name: found for name, found in homes.items() if len(found) > 1}
