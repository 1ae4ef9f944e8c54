"""No module of the source imports itself through others, not even from inside a function.

The contracts of ``lint-imports`` order the packages. This covers the files within them.
"""

import graphlib

import grimp


def test_the_modules_form_no_cycle():
    graph = grimp.build_graph("normkit", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # its error names the cycle
    assert order.index("normkit.errors") < order.index("normkit.catalog")
