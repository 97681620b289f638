"""import-linter's own contracts, shown Cython's imports too: it reads neither .pxd files nor `cython.cimports`."""

import copy
import re
from pathlib import Path

import grimp
from importlinter.contracts.acyclic_siblings import AcyclicSiblingsContract
from importlinter.contracts.layers import LayersContract

CIMPORT = re.compile(r"from (?:cython\.cimports\.(infinirt_core\S*) import|(infinirt_core\S*) cimport (\w+))")


def with_cimports(graph):
    graph = copy.deepcopy(graph)
    for path in (*Path("infinirt_core").rglob("*.py"), *Path("infinirt_core").rglob("*.pxd")):
        importer = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if found := CIMPORT.search(line):
                imported = found[1] or found[2]
                imported += f".{found[3]}" if Path(*imported.split(".")).is_dir() else ""
                if imported != importer:
                    graph.add_import(
                        importer=importer, imported=imported, line_number=number, line_contents=line
                    )
    return graph


class Layers(LayersContract):
    def check(self, graph, verbose):
        return super().check(with_cimports(graph), verbose)


class Acyclic(AcyclicSiblingsContract):
    def check(self, graph, verbose):
        graph = copy.deepcopy(graph)
        at_run_time = grimp.build_graph("infinirt_core", exclude_type_checking_imports=True, cache_dir=None)
        for pair in graph.find_matching_direct_imports("infinirt_core._api.* -> infinirt_core._api.*"):
            if not at_run_time.direct_import_exists(**pair):
                graph.remove_import(**pair)
        return super().check(with_cimports(graph), verbose)
