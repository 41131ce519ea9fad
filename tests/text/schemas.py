"""Varied JSON Schemas by name, which must all be enforced, and some that cannot be."""

import datetime
import decimal
import enum
import uuid
from typing import Annotated, Literal

from pydantic import UUID4, BaseModel, Field


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def array(items, most=3, **keywords):
    return {"type": "array", "items": items, "maxItems": most, **keywords}


BOOLEAN = {"type": "boolean"}
WORD = {"type": "string", "maxLength": 12}
ONE_TO_FIVE = {"type": "integer", "minimum": 1, "maximum": 5}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    colour: Colour = Field(Colour.RED, description="Of its coat")


class Owner(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    nickname: str | None = Field(None, max_length=8, examples=["Bo"])


class Leaf(BaseModel):
    op: Literal["leaf"]
    value: bool


class Negation(BaseModel):
    op: Literal["not"]
    of: Annotated["Leaf | Negation", Field(discriminator="op")]


class Order(BaseModel):
    id: UUID4
    batch: uuid.UUID
    day: datetime.date
    price: decimal.Decimal
    size: tuple[bool, Colour]
    stock: dict[Colour, bool]


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)

SCHEMAS = {
    "one boolean": record(ok=BOOLEAN),
    "person": record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "enum": {"enum": ["red", "grün", 'a "b"', 3, None, [1], {"a": True}]},
    "const": record(version={"const": 2}, unit={"const": "°C"}),
    "bare string": {"type": "string", "minLength": 2, "maxLength": 5},
    "bare integer": {"type": "integer", "exclusiveMinimum": -20, "exclusiveMaximum": 20},
    "fraction": record(p={"type": "number", "minimum": 0.25, "maximum": 0.75}),
    "multiple": record(n={"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 500}),
    "int64": record(
        n={"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}
    ),
    "nullable": record(note={"type": ["string", "null"], "maxLength": 6}),
    "optional": record(a=DIGIT, b=BOOLEAN, c=WORD) | {"required": ["b"]},
    "empty properties": record(),
    "open object": {"type": "object", "properties": {}},
    "huge maxLength": record(text={"type": "string", "maxLength": 2**53}),
    "list of records": array(record(id=DIGIT, tags=array(WORD, 2)), minItems=1, uniqueItems=False),
    "tuple": {"type": "array", "prefixItems": [DIGIT, BOOLEAN], "items": False, "minItems": 2},
    "pattern": record(code={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"}),
    "formats": record(
        at={"type": "string", "format": "date-time"}, ip={"type": "string", "format": "ipv4"}
    ),
    "mapping": {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    "patterned keys": {
        "type": "object",
        "propertyNames": {"pattern": "^x[a-c]$"},
        "additionalProperties": BOOLEAN,
        "maxProperties": 2,
    },
    "a pattern that only a property matches": record(a=DIGIT)
    | {"patternProperties": {"^a$": {"minimum": 5}}},
    "a pattern that only required keys match": {
        "allOf": [{"required": ["a", "b"]}],
        "type": "object",
        "propertyNames": {"pattern": "^[ab]$"},
        "additionalProperties": BOOLEAN,
    },
    "a pattern that nothing matches": record(a=DIGIT) | {"patternProperties": {r"[^\s\S]": True}},
    "a pattern with keys to spare": record(a=DIGIT)
    | {"patternProperties": {"^[ab]$": DIGIT | {"minimum": 5}}},
    "an option that no integer fits": record(
        a=BOOLEAN, b={"type": "integer", "exclusiveMinimum": 0, "maximum": 1.2, "multipleOf": 0.3}
    )
    | {"required": ["a"]},
    "options that no integer fits once they are merged": record(
        a=BOOLEAN,
        b={"allOf": [ONE_TO_FIVE, {"multipleOf": 0.7}]},
        c=ONE_TO_FIVE | {"type": ["integer"], "multipleOf": 0.7},
        d={"allOf": [record(n=ONE_TO_FIVE), record(n={"multipleOf": 0.7})]},
    )
    | {"required": ["a"]},
    "an integer merged with a fraction's multiples": {
        "allOf": [{"type": "integer", "minimum": -9, "maximum": -1}, {"multipleOf": 0.7}]
    },
    "anyOf": record(value={"anyOf": [DIGIT, WORD, record(deep=BOOLEAN)]}),
    "oneOf by type": record(value={"oneOf": [DIGIT, BOOLEAN, array(DIGIT)]}),
    "allOf": {"allOf": [DIGIT, {"minimum": 4}, {"multipleOf": 2}]},
    "ref": record(a={"$ref": "#/$defs/a~1b"}, b={"$ref": "#/$defs/a~1b", "title": "B"})
    | {"$defs": {"a/b": record(x=DIGIT), "unused": {"uniqueItems": True}}},
    "recursive": record(n=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "keywords as names": record(**{"not": BOOLEAN, "$ref": DIGIT, "x-guidance": BOOLEAN}),
    "pydantic union": Owner.model_json_schema(),
    "pydantic recursive union": Negation.model_json_schema(),
    "pydantic types": Order.model_json_schema(),
    "zod 3": record(
        a=WORD, b={"$ref": "#/properties/a"}, c={"anyOf": [{"not": {}}, BOOLEAN], "default": True}
    )
    | {"$schema": "http://json-schema.org/draft-07/schema#"},
    "zod 4": record(
        n={"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
        email={"type": "string", "format": "email", "pattern": ZOD_EMAIL},
        flags={
            "type": "object",
            "propertyNames": {"type": "string"},
            "additionalProperties": BOOLEAN,
        },
        event={"oneOf": [record(type={"const": "on"}), record(type={"const": "off"}, n=DIGIT)]},
    )
    | {"$schema": "https://json-schema.org/draft/2020-12/schema"},
}


def chain(length):
    links = {str(i): array({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): BOOLEAN}}


def backwards(length):
    """A chain that looks shallow to whoever meets its links from the end."""
    links = {str(i): {"$ref": f"#/$defs/{i}"} for i in reversed(range(length))}
    return {"properties": links, "anyOf": [{"$ref": "#/$defs/0"}], "$defs": chain(length)["$defs"]}


UNENFORCEABLE = [
    ("uniqueItems", array(DIGIT, uniqueItems=True)),
    ("not", {"not": DIGIT}),
    ("if", {"if": DIGIT, "then": {"const": 1}}),
    ("contains", {"contains": DIGIT}),
    ("oneOf", {"oneOf": [DIGIT, {"type": "number"}]}),
    ("oneOf", {"oneOf": [record(t={"enum": [1, 2]}), record(t={"enum": [2, 3]})]}),
    ("format", {"type": "string", "format": "isbn"}),
    ("pattern", {"type": "string", "pattern": "^(?=a)b"}),
    ("patternProperties", {"patternProperties": {"a": DIGIT, "b": WORD}}),
    ("propertyNames", {"propertyNames": {"maxLength": 2}}),
    ("dependentRequired", {"dependentRequired": {"a": ["b"]}}),
    ("minProperties", {"type": "object", "minProperties": 2}),
    ("maxProperties", {"properties": {"a": DIGIT, "b": DIGIT}, "maxProperties": 1}),
    ("minProperties", {"type": "object", "minProperties": 2**70}),
    ("pattern", {"type": "string", "pattern": 2**70}),
    ("const", {"const": 2**60 + 1}),
    ("minimum", {"type": "integer", "minimum": 5, "maximum": 4}),
    ("required", {"type": "string", "required": True}),
    ("$ref", {"$ref": "http://127.0.0.1:1/schema.json"}),
    ("$ref", {"$ref": "#/$defs/missing"}),
]
