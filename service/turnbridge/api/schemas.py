"""JSON Schemas of the wire types, for either encoding."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, get_args, get_origin

import msgspec
import numpy as np
from msgspec import Struct, structs

from turnbridge.wire.arrays import scalar_type

Schema = dict[str, Any]

_REF = "#/components/schemas/"
_BINARY = {"type": "string", "format": "binary", "description": "MessagePack's bin type."}


def _as_list(annotation: Any) -> Schema:
    kinds = {"b": "boolean", "i": "integer", "u": "integer", "f": "number"}
    row = {"type": "array", "items": {"type": kinds[np.dtype(scalar_type(annotation)).kind]}}
    return {"type": "array", "items": row} if get_args(annotation)[0] == tuple[int, int] else row


def _as_bytes(annotation: Any) -> Schema:
    properties = {
        "dtype": {"const": np.dtype(scalar_type(annotation)).name},
        "shape": {"type": "array", "items": {"type": "integer"}},
        "data": _BINARY | {"description": "The elements, little-endian, in MessagePack's bin type."},
    }
    return {"type": "object", "properties": properties, "required": list(properties)}


class Schemas:
    """Makes the schemas of `types` together, so that they share components."""

    def __init__(self, types: Iterable[Any], packed_types: Iterable[Any], queries: Iterable[type[Struct]]) -> None:
        self._json, self.components = _generate(list(types), _as_list)
        self.queries = {kind: _generate([kind], _as_list)[1][kind.__name__] for kind in queries}
        """Not components, since each field becomes a parameter."""
        self._packed, packed = _generate(list(packed_types), _as_bytes)
        for component in packed.values():
            for field in component.get("properties", {}).values():
                if field.pop("contentEncoding", None):
                    field |= _BINARY
        # A component gets a second name only if it, or one that it refers to, differs in MessagePack.
        renamed: set[str] = set()
        while fresh := {name for name in packed.keys() - renamed if packed[name] != self.components[name]}:
            renamed |= fresh
            packed = {name: _with_packed_refs(component, fresh) for name, component in packed.items()}
        self._packed = {kind: _with_packed_refs(schema, renamed) for kind, schema in self._packed.items()}
        self.components |= {f"Packed{name}": packed[name] | {"title": f"Packed{name}"} for name in sorted(renamed)}

    def json(self, kind: Any) -> Schema:
        return self._json[kind]

    def packed(self, kind: Any) -> Schema:
        return self._packed[kind]


def _generate(types: list[Any], array_schema: Callable[[Any], Schema]) -> tuple[dict[Any, Schema], dict[str, Schema]]:
    classes: dict[type[Struct], None] = {}
    _collect(types, classes)
    kinds = [*types, *classes]
    made, components = msgspec.json.schema_components(
        kinds, schema_hook=lambda _: {"type": "array"}, ref_template=_REF + "{name}"
    )
    schemas = dict(zip(kinds, made, strict=True))
    for cls in classes:
        properties = components[schemas[cls]["$ref"].removeprefix(_REF)]["properties"]
        for field in structs.fields(cls):
            # msgspec gives a hook the class `ndarray` without its element type, so that is filled in here.
            kind = get_args(field.type)[0] if get_origin(field.type) is Annotated else field.type
            for option in (kind, *get_args(kind)):
                if get_origin(option) is np.ndarray:
                    described = properties[field.encode_name]
                    described.get("anyOf", [described])[0].update(array_schema(option))
    return schemas, components


def _collect(types: Iterable[Any], classes: dict[type[Struct], None]) -> None:
    for kind in types:
        if not (isinstance(kind, type) and issubclass(kind, Struct)):
            _collect(get_args(kind), classes)
        elif kind not in classes:
            classes[kind] = None
            _collect((field.type for field in structs.fields(kind)), classes)


def _with_packed_refs(schema: Schema, names: set[str]) -> Schema:
    def rename(found: re.Match[str]) -> str:
        return f"{_REF}Packed{found[1]}" if found[1] in names else found[0]

    return msgspec.json.decode(re.sub(rf"{_REF}([\w.-]+)", rename, msgspec.json.encode(schema).decode()), type=Schema)
