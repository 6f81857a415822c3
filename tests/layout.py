"""Checks the shape of the workspace: what each crate may depend on, and that no files import each other in a circle."""

import re
import subprocess
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
USE = re.compile(r"(?m)^\s*(?:pub(?:\(\w+\))? )?use ([\w\s:{},*]+);")

CLIENTS = {"kube", "reqwest"}
IO = CLIENTS | {"hyper", "rustix", "tokio"}
ENVOY = {"envoy-types", "rbacd-envoy"}
PLANES = ENVOY | {"rbacd-ztunnel"}
XDS = PLANES | {"rbacd-xds"}
KNOWS_NOTHING_OF = {
    "rbacd-policy": IO | XDS,
    "rbacd-analysis": IO | XDS,
    "rbacd-evidence": IO | XDS,
    "rbacd-counts": IO | XDS,
    "rbacd-history": IO | XDS,
    "rbacd-audit": IO | XDS,
    "rbacd-migration": IO | XDS,
    "rbacd-status": IO | XDS,
    "rbacd-xds": IO | ENVOY | {"rbacd-policy"},
    "rbacd-turns": CLIENTS | XDS | {"rbacd-policy"},
    "rbacd-index": CLIENTS | PLANES,
    "rbacd-envoy": CLIENTS,
    "rbacd-ztunnel": CLIENTS | ENVOY,
    "rbacd-api": PLANES | {"rbacd-server", "rbacd-runtime"},
    "rbacd-sources": XDS | {"kube"},
    "rbacd-kube": XDS,
    "rbacd-ports": CLIENTS | XDS | {"rbacd-policy", "rbacd-identity"},
    "rbacd-identity": {"rbacd-policy", "kube"},
    "rbacd-sidecar": XDS | {"kube"},
    "rbacd-server": PLANES,
}
# Envoy's generated types bring a transport with them, so here only the crate's own dependencies count.
USES_NOTHING_OF = {"rbacd-envoy": IO | {"tonic"}, "rbacd-ztunnel": IO | {"tonic"}}

Module = tuple[str, ...]


def expand(tree: str) -> Iterator[list[str]]:
    """The paths of a `use` tree: `a::{b, c::d}` gives `a::b` and `a::c::d`."""
    path: list[str] = []
    groups: list[list[str]] = [[]]
    for token in re.findall(r"\w+(?: as \w+)?|[{},*]", tree + ","):
        if token == "{":
            groups.append(groups[-1] + path)
            path = []
        elif token in ",}":
            if path:
                yield groups[-1] + path
            path = []
            if token == "}":
                groups.pop()
        else:
            path.append(token.split(" as ")[0])


class Crate:
    def __init__(self, source: Path) -> None:
        self.files: dict[Module, Path] = {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            if "tests" not in parts:
                self.files[parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts] = file
        self.code = {module: code_of(file) for module, file in self.files.items()}
        self.imports = {
            module: [path for tree in USE.findall(code) for path in expand(tree)] for module, code in self.code.items()
        }

    def home(self, module: Module, path: list[str]) -> Module | None:
        """The module that defines what `path` names in `module`. `None` is another crate."""
        at = module
        for index, name in enumerate(path):
            if name == "crate":
                at = ()
            elif name == "super":
                at = at[:-1]
            elif (*at, name) in self.files:
                at = (*at, name)
            elif name != "self":
                imported = [other for other in self.imports[at] if other[-1] == name != other[0]]
                if imported:
                    return self.home(at, imported[0] + path[index + 1 :])
                return at if index > 0 else None
        return at

    def needs(self, module: Module) -> set[Module]:
        """Passing a name on with `pub use` is no need of it, and a module's parts may use what it defines itself."""
        code = self.code[module]
        body = USE.sub("", code)
        paths = [path for path in self.imports[module] if re.search(rf"\b{re.escape(path[-1])}\b(?!;\n)", body)]
        paths += [path.split("::") for path in re.findall(r"\w+(?:::\w+)+", body)]
        homes = (self.home(module, path) for path in paths)
        return {home for home in homes if home is not None and home != module[: len(home)]}


def code_of(file: Path) -> str:
    product = re.split(r"#\[cfg\((?:all\()?test.*\nmod tests \{", file.read_text())[0]
    return re.sub(r"(?m)^\s*//.*", "", product)


def circles() -> Iterator[str]:
    for source in sorted(ROOT.glob("crates/*/src")):
        crate = Crate(source)
        graph = {module: crate.needs(module) for module in crate.files}
        while True:
            try:
                TopologicalSorter(graph).prepare()
                break
            except CycleError as error:
                circle = error.args[1][::-1]
                yield "a circle of imports: " + " -> ".join(str(crate.files[it].relative_to(ROOT)) for it in circle)
                graph[circle[0]].discard(circle[1])


def dependencies(crate: str, *flags: str) -> set[str]:
    command = ["cargo", "tree", "--locked", "--edges=normal", "--prefix=none", "--format={p}", "-p", crate, *flags]
    tree = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {line.split()[0] for line in tree.splitlines()[1:]}


def trespasses() -> Iterator[str]:
    for crate, banned in KNOWS_NOTHING_OF.items():
        for other in sorted(dependencies(crate) & banned):
            yield f"{crate} must know nothing of {other}, but depends on it"
    for crate, banned in USES_NOTHING_OF.items():
        for other in sorted(dependencies(crate, "--depth=1") & banned):
            yield f"{crate} must not use {other}"


def main() -> int:
    faults = [*trespasses(), *circles()]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
