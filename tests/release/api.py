"""Prints Rust that uses every documented item of some crates, given rustdoc's JSON of them.

It compiles against a later version only if that has kept them all. The compiler is the judge, so
an alias or a forwarder will do, and a version number excuses nothing. Each use is one line, which
an error then quotes.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from rustdoc import Crate, Node, Writer, angled, tagged

# A user cannot name these, or gains nothing by it.
IGNORED_TRAITS = {"Drop", "Freeze", "PublicFlags", "StructuralPartialEq", "UnsafeUnpin"}
NO_GENERICS: Node = {"params": [], "where_predicates": []}


class Uses:
    def __init__(self, crate: Crate, public: dict[str, str]) -> None:
        self.crate, self.public = crate, public

    def writer(self, this: str = "Self") -> Writer:
        return Writer(self.crate, self.public, this)

    def of_export(self, path: str, number: int) -> Iterator[str]:
        yield f"use {path};"
        item = self.crate.item(number)
        if item is None:
            # Another crate's item is checked there. It must stay the same item here.
            if self.crate.json["paths"][str(number)]["kind"] != "trait":
                yield f"fn f(x: {self.writer().name(number)}) -> {path} {{ x }}"
            return
        kind, inner = tagged(item["inner"])
        match kind:
            case "function":
                yield self.call(path, inner, "", NO_GENERICS)
            case "constant":
                yield f"const C: {self.writer().type(inner['type'])} = {path};"
                if value := inner["const"]["value"]:
                    yield f"const _: () = assert!({path} == {value});"
            case "type_alias":
                yield f"fn f(x: {self.writer().type(inner['type'])}) -> {path} {{ x }}"
            case "struct" | "enum":
                yield from self.of_data(path, item)
                for impl in inner["impls"]:
                    yield from self.of_impl(self.crate.item(impl)["inner"]["impl"])
            case "trait":
                yield from self.of_trait(path, inner)
            case _:
                raise NotImplementedError(f"{path} is of the kind {kind}")

    def call(self, path: str, function: Node, this: str, outer: Node) -> str:
        """A function with the same signature, which calls that one."""
        writer, signature, header = self.writer(this), function["sig"], function["header"]
        names, where = writer.generics(outer, function["generics"])
        inputs = [writer.type(node) for _, node in signature["inputs"]]
        # Only a method may leave out that its result borrows from the first argument.
        if inputs and signature["inputs"][0][0] == "self" and "&'_" in inputs[0]:
            inputs[0] = inputs[0].replace("&'_", "&'this", 1)
            names.insert(0, "'this")
            writer.elided = "'this"
        types = [name for name in writer.generics(function["generics"])[0] if name[0] != "'"]
        call = f"{path}{'::' * bool(types)}{angled(types)}"
        call += f"({', '.join(f'a{n}' for n in range(len(inputs)))})"
        call += ".await" * header["is_async"]
        if header["is_unsafe"]:
            call = f"unsafe {{ {call} }}"
        qualifier = "const " * header["is_const"] + "async " * header["is_async"]
        parameters = ", ".join(f"a{n}: {text}" for n, text in enumerate(inputs))
        output = writer.output(signature)
        return f"{qualifier}fn f{angled(names)}({parameters}){output}{where} {{ {call} }}"

    def fields(self, shape: Node) -> tuple[dict[str, str], bool]:
        """The public fields of a struct or a variant, and whether it has no others."""
        kind, inner = tagged(shape)
        numbers = inner if kind == "tuple" else inner["fields"] if inner else []
        items = [self.crate.item(number) for number in numbers if number is not None]
        hides = None in numbers or (isinstance(inner, dict) and inner["has_stripped_fields"])
        write = self.writer().type
        return {item["name"]: write(item["inner"]["struct_field"]) for item in items}, not hides

    def of_data(self, path: str, item: Node) -> Iterator[str]:
        """Reads each field, builds what can be built, and matches what can be matched."""
        kind, inner = tagged(item["inner"])
        names, where = self.writer().generics(inner["generics"])
        head, this = f"fn f{angled(names)}", path + angled(names)
        variants = [self.crate.item(number) for number in inner.get("variants", [])]
        shapes = {f"{path}::{one['name']}": one for one in variants} or {path: item}
        for name, shape in shapes.items():
            form = tagged(shape["inner"])[1]["kind"]
            fields, is_whole = self.fields(form)
            for field, text in fields.items():
                body = f"if let {name} {{ {field}: y, .. }} = x {{ let _: *mut {text} = y; }}"
                yield f"{head}(x: &mut {this}){where} {{ {body} }}"
            if is_whole and "non_exhaustive" not in shape["attrs"]:
                values = [f"a{n}" for n in range(len(fields))]
                parameters = ", ".join(map("{}: {}".format, values, fields.values()))
                if isinstance(form, str):
                    built = name
                elif "tuple" in form:
                    built = f"{name}({', '.join(values)})"
                else:
                    built = f"{name} {{ {', '.join(map('{}: {}'.format, fields, values))} }}"
                yield f"{head}({parameters}) -> {this}{where} {{ {built} }}"
        if kind == "enum":
            arms = [f"{name} {{ .. }} => ()" for name in shapes]
            arms += ["_ => ()"] * ("non_exhaustive" in item["attrs"])
            yield f"{head}(x: {this}){where} {{ match x {{ {', '.join(arms)} }} }}"
            yield from self.of_discriminants(shapes)

    def of_discriminants(self, variants: dict[str, Node]) -> Iterator[str]:
        if all(one["inner"]["variant"]["kind"] == "plain" for one in variants.values()):
            value = -1
            for name, one in variants.items():
                given = one["inner"]["variant"]["discriminant"]
                value = int(given["value"]) if given else value + 1
                yield f"const _: () = assert!({name} as i128 == {value});"

    def of_impl(self, impl: Node) -> Iterator[str]:
        trait = impl["trait"]
        if impl["blanket_impl"] or impl["is_negative"]:
            return
        if trait and self.crate.definition(trait["id"]).rpartition("::")[2] in IGNORED_TRAITS:
            return
        this = self.writer().type(impl["for"])
        writer = self.writer(this)
        constraints = []
        for item in map(self.crate.item, impl["items"]):
            kind, inner = tagged(item["inner"])
            if kind == "assoc_type":
                constraints.append(f"{item['name']} = {writer.type(inner['type'])}")
            elif not trait and kind == "function":
                yield self.call(f"<{this}>::{item['name']}", inner, this, impl["generics"])
            elif not trait:
                yield f"const C: {writer.type(inner['type'])} = <{this}>::{item['name']};"
        if trait:
            names, where = writer.generics(impl["generics"])
            bound = writer.path(trait, tuple(constraints))
            yield f"fn f{angled(names)}(x: {this}) -> impl {bound}{where} {{ x }}"

    def of_trait(self, path: str, trait: Node) -> Iterator[str]:
        """Calls each method, and implements the trait with its required methods and with all."""
        writer, this = self.writer(), f"(dyn {path} + 'static)"
        required, provided = list[str](), list[str]()
        for item in map(self.crate.item, trait["items"]):
            method = item["inner"]["function"]
            yield self.call(f"{path}::{item['name']}", method, this, NO_GENERICS)
            inputs = ", ".join(f"{name}: {writer.type(of)}" for name, of in method["sig"]["inputs"])
            head = f"{'unsafe ' * method['header']['is_unsafe']}fn {item['name']}({inputs})"
            text = f"{head}{writer.output(method['sig'])} {{ loop {{}} }}"
            (provided if method["has_body"] else required).append(text)
        for methods in (required, required + provided):
            yield "\n".join([f"struct S; impl {path} for S {{", *methods, "}"])
        supertraits = writer.bounds(trait["bounds"])
        yield f"fn f(x: impl {path} + 'static) -> impl {supertraits} {{ x }}"


def main() -> None:
    crates = [Crate(Path(name)) for name in sys.argv[1:]]
    public = {
        crate.definition(number): path
        for crate in crates
        for path, number in crate.exports()
        if crate.item(number)
    }
    for crate in crates:
        uses = [use for export in crate.exports() for use in Uses(crate, public).of_export(*export)]
        name = crate.item(crate.json["root"])["name"]
        if not uses:
            sys.exit(f"release: rustdoc shows no item of {name}")
        print(f"{name}: {len(uses)} uses of its API", file=sys.stderr)
        for use in uses:
            print(f"const _: () = {{ {use} }};")


if __name__ == "__main__":
    main()
