"""Reads rustdoc's JSON, and writes its types as Rust that another crate can use."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Node = Any

# rustdoc gives the place of a definition, which is often in a private module. For the standard
# library, the first module is the public one unless it is listed here.
PUBLIC_MODULES = {
    "std::os::fd::owned": "std::os::fd",
    "libc": "libc",
    "mio::event": "mio::event",
    "mio": "mio",
    "bitflags::iter": "bitflags::iter",
    "bitflags": "bitflags",
    "serde_core": "serde",
    "tokio::io": "tokio::io",
    "tokio::net": "tokio::net",
}


def tagged(node: Node) -> tuple[str, Node]:
    """The name and content of a variant of one of rustdoc's enums."""
    if isinstance(node, str):
        return node, None
    ((kind, content),) = node.items()
    return kind, content


def angled(parts: list[str]) -> str:
    return f"<{', '.join(parts)}>" if parts else ""


class Crate:
    def __init__(self, file: Path) -> None:
        self.json = json.loads(file.read_text())

    def item(self, number: int) -> Node:
        return self.json["index"].get(str(number))

    def definition(self, number: int) -> str:
        return "::".join(self.json["paths"][str(number)]["path"])

    def exports(self, module: Node = None, path: str = "") -> Iterator[tuple[str, int]]:
        """Every public path, with its item."""
        module = module or self.item(self.json["root"])
        path = path or module["name"]
        for number in module["inner"]["module"]["items"]:
            item = self.item(number)
            kind, inner = tagged(item["inner"])
            if kind == "module":
                yield from self.exports(item, f"{path}::{item['name']}")
            elif kind == "use":
                yield f"{path}::{inner['name']}", inner["id"]
            else:
                yield f"{path}::{item['name']}", number


class Writer:
    """`public` has a public path for each definition, and `this` is what `Self` stands for."""

    def __init__(self, crate: Crate, public: dict[str, str], this: str = "Self") -> None:
        self.crate, self.public, self.this = crate, public, this
        self.elided = "'_"

    def name(self, number: int) -> str:
        definition = self.crate.definition(number)
        if definition in self.public:
            return self.public[definition]
        crate, module, *_ = definition.split("::")
        last = definition.rpartition("::")[2]
        for prefix, public in PUBLIC_MODULES.items():
            if definition.startswith(f"{prefix}::"):
                return f"{public}::{last}"
        if crate not in ("alloc", "core", "std"):
            raise LookupError(f"{definition} has no public path")
        return f"std::{module}::{last}"

    def path(self, node: Node, constraints: tuple[str, ...] = ()) -> str:
        kind, arguments = tagged(node["args"] or "none")
        if kind == "parenthesized":
            inputs = ", ".join(map(self.type, arguments["inputs"]))
            return f"{self.name(node['id'])}({inputs}){self.output(arguments)}"
        parts = []
        if kind == "angle_bracketed":
            for kind, argument in map(tagged, arguments["args"]):
                parts.append(self.lifetime(argument) if kind == "lifetime" else self.type(argument))
            for one in arguments["constraints"]:
                parts.append(f"{one['name']} = {self.type(one['binding']['equality']['type'])}")
        return self.name(node["id"]) + angled([*parts, *constraints])

    def lifetime(self, name: str | None) -> str:
        return self.elided if name in (None, "'_") else str(name)

    def output(self, signature: Node) -> str:
        return f" -> {self.type(signature['output'])}" if signature["output"] else ""

    def type(self, node: Node) -> str:
        kind, inner = tagged(node)
        match kind:
            case "resolved_path":
                return self.path(inner)
            case "generic" | "primitive":
                return {"Self": self.this, "never": "!"}.get(inner, str(inner))
            case "tuple":
                return f"({''.join(f'{self.type(part)}, ' for part in inner)})"
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "borrowed_ref":
                lifetime = self.lifetime(inner["lifetime"])
                return f"&{lifetime} {'mut ' * inner['is_mutable']}{self.type(inner['type'])}"
            case "impl_trait":
                return f"(impl {self.bounds(inner)})"
            case "dyn_trait":
                parts = [self.path(one["trait"]) for one in inner["traits"]] + [inner["lifetime"]]
                return f"(dyn {' + '.join(filter(None, parts))})"
            case "function_pointer":
                inputs = ", ".join(self.type(one) for _, one in inner["sig"]["inputs"])
                return f"fn({inputs}){self.output(inner['sig'])}"
        raise NotImplementedError(f"a type of the kind {kind}")

    def bounds(self, nodes: Node) -> str:
        parts = []
        for kind, bound in map(tagged, nodes):
            if kind == "trait_bound":
                parts.append("?" * (bound["modifier"] == "maybe") + self.path(bound["trait"]))
            elif kind == "use":
                parts.append(f"use<{', '.join(tagged(name)[1] for name in bound)}>")
            else:
                parts.append(self.lifetime(bound))
        return " + ".join(parts)

    def generics(self, *nodes: Node) -> tuple[list[str], str]:
        """The parameters, lifetimes first, and a `where` clause with all of their bounds."""
        names, clauses = [], []
        for node in nodes:
            for parameter in node["params"]:
                kind, inner = tagged(parameter["kind"])
                # A synthetic one stands for an `impl Trait` among the arguments.
                if not inner.get("is_synthetic"):
                    names.append(parameter["name"])
                    if kind == "type" and inner["bounds"]:
                        clauses.append(f"{parameter['name']}: {self.bounds(inner['bounds'])}")
            for predicate in node["where_predicates"]:
                inner = predicate["bound_predicate"]
                clauses.append(f"{self.type(inner['type'])}: {self.bounds(inner['bounds'])}")
        names.sort(key=lambda name: not name.startswith("'"))
        return names, f" where {', '.join(clauses)}" if clauses else ""
