import ast
from pathlib import Path

import modelport
from modelport.build.core.table import built_in
from modelport.runtime.engines.table import resolve

PACKAGE = Path(modelport.__file__).parent


def test_all_that_the_backends_name_is_there():
    """The modules are read and not imported, since they need every framework."""
    declared = [vars(each) for backend in built_in() for each in (backend, *backend.records)]
    targets = {value for fields in declared for value in fields.values() if str(value).startswith("modelport.")}
    assert len(targets) > 50
    for target in targets:
        module, _, name = target.partition(":")
        tree = ast.parse(PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py").read_bytes())
        assert not name or name in {getattr(node, "name", None) for node in tree.body}, target
    assert all(callable(resolve(backend.planner)) for backend in built_in() if backend.planner)
