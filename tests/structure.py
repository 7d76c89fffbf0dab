"""Fails if a crate's modules import each other in a circle, if its root has too many files, or if
one type's name has two meanings.

    python tests/structure.py [SOURCE_FOLDER ...]

A module imports the one that defines a name that it uses, through any re-exports. Among the files
and folders that share a parent, each folder counts as one. Comments and unit tests do not count.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]

ROOT = Path(__file__).parent.parent
CRATES = [
    "src",
    "src/bin/rpipe",
    "devices/src",
    "devices/standin/src",
    "engine/src",
    "offload/src",
    "python/src",
    "recipes/src",
    "schedules/src",
]
MOST_LOOSE_FILES = {"src": 6, "engine/src": 6}
# Each stands for one idea in several places: a crate's error, a command's flags, a public face of
# an inner type, or the twin of a type on another architecture.
SHARED_NAMES = {
    *("Error", "Result", "Arguments", "NativeBf16", "Packed"),
    *(
        "Evaluation",
        "Example",
        "Job",
        "Model",
        "Recipe",
        "StepHandle",
        "StepReport",
        "Trace",
        "Trainer",
    ),
}
TYPE = re.compile(r"^(?:pub(?:\([^)]*\))? )?(?:struct|enum|trait|type) (\w+)", re.MULTILINE)
USE = re.compile(r"^(pub(?:\([^)]*\))? )?use ([^;]+);", re.MULTILINE)
DECLARATION = re.compile(r"\bmod \w+;|\bpub\(in [^)]*\)")
NOT_CODE = re.compile(
    r'//.*|"(?:\\.|[^"\\\n])*"|^( *)#\[(?:cfg\(test\)|test)\]\n.*\{\n(?s:.*?)^\1\}', re.MULTILINE
)


def used_paths(tree: str) -> Iterator[Module]:
    """Each path in the argument of a `use`."""
    stack: list[Module] = [()]
    path: Module = ()
    for token in re.findall(r"\w+|[{},*]", re.sub(r"\s+as \w+", "", tree) + ","):
        if token == "{":
            stack.append(stack[-1] + path)
        elif token not in "},":
            path += (token,)
            continue
        elif path:
            yield stack[-1] + (() if path == ("self",) else path)
        if token == "}":
            stack.pop()
        path = ()


class Crate:
    def __init__(self, folder: Path) -> None:
        self.code: dict[Module, str] = {}
        for file in folder.rglob("*.rs"):
            parts = file.relative_to(folder).with_suffix("").parts
            if parts[0] != "bin":
                module = parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts
                self.code[module] = NOT_CODE.sub("", file.read_text())

    def definer(self, module: Module, path: Module) -> Module | None:
        """The module that defines `path`, as `module` writes it, unless another crate does."""
        if path[0] not in ("crate", "super", "self") and (*module, path[0]) not in self.code:
            return None
        for part in path:
            if part in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[part]
            elif (*module, part) in self.code:
                module = (*module, part)
            else:
                return self.origin(module, part)
        return module

    def origin(self, module: Module, name: str) -> Module | None:
        """The module that defines a `name` that `module` has."""
        if name == "*":
            return module
        code = self.code[module]
        trees = [tree for _, tree in USE.findall(code)]
        renamed = re.search(rf"(\w+) as {name}\b", ",".join(trees))
        name = renamed[1] if renamed else name
        imports = [path for tree in trees for path in used_paths(tree)]
        for path in imports:
            if path[-1] == name:
                return self.definer(module, path)
        globbed = [self.definer(module, path[:-1]) for path in imports if path[-1] == "*"]
        for candidate in [*filter(None, globbed), module]:
            if re.search(rf"\b{re.escape(name)}\b", self.code[candidate]):
                return candidate
        return None

    def imports(self, module: Module) -> set[Module]:
        code = self.code[module]
        paths = [it for is_pub, tree in USE.findall(code) if not is_pub for it in used_paths(tree)]
        body = DECLARATION.sub("", USE.sub("", code))
        paths += [
            tuple(it.split("::")) for it in re.findall(r"(?<![:\w])[a-z_]\w*(?:::\w+)+", body)
        ]
        exported = (it for is_pub, tree in USE.findall(code) if is_pub for it in used_paths(tree))
        paths += [it for it in exported if re.search(rf"\b{re.escape(it[-1])}\b", body)]
        found = (self.definer(module, path) for path in paths)
        return {other for other in found if other is not None and other != module}

    def circles(self) -> Iterator[str]:
        """One for each folder that has any."""
        graphs: dict[Module, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for module in self.code:
            for other in self.imports(module):
                own, theirs = (*module, "mod"), (*other, "mod")
                depth = next(at for at, part in enumerate(own) if part != theirs[at])
                graphs[module[:depth]][theirs[depth]].add(own[depth])
        for folder, graph in graphs.items():
            try:
                graphlib.TopologicalSorter(graph).prepare()
            except graphlib.CycleError as error:
                yield f"{'/'.join(folder) or '.'}: {' imports '.join(reversed(error.args[1]))}"


def main() -> None:
    faults = []
    definers = defaultdict(list)
    for name in sys.argv[1:] or CRATES:
        crate = Crate(ROOT / name)
        faults += [f"{name}/{circle}" for circle in crate.circles()]
        for module, code in crate.code.items():
            if module and module[-1].endswith(("tests", "model_check")):
                continue
            for type_name in set(TYPE.findall(code)) - SHARED_NAMES:
                definers[type_name].append("/".join((name, *module)))
        loose = len(list((ROOT / name).glob("*.rs")))
        if loose > MOST_LOOSE_FILES.get(name, loose):
            faults.append(f"{name} has {loose} loose files")
    for type_name, modules in definers.items():
        if len(modules) > 1:
            faults.append(f"{type_name} is defined in {' and '.join(modules)}")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
