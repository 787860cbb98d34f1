"""Field types for what users write, and one readable message when it is wrong."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)

from ...errors import InvalidRequest
from .units import (
    DURATION_TEXT,
    LARGEST,
    LONGEST_TEXT,
    MIB,
    PRIORITY_TEXT,
    RATE_TEXT,
    SIZE_TEXT,
    parse_duration,
    parse_priority,
    parse_rate,
    parse_size,
)

_PROBLEMS_SHOWN = 5
_MOST_KEYS = 2000  # more than any field allows. Pydantic would check every entry before it counts them
# Pydantic puts these among the names of fields: its mark for a key, and the tags of our unions.
_NO_PLACES = ("[key]", "[text]", "[argv]", "[upload]")


def _utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("is not valid UTF-8") from None
    return text


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("contains a NUL character")
    return text


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


class SchemaHints:
    """Keywords that tell the OpenAPI description what a validator checks. They check nothing themselves."""

    def __init__(self, **keywords: Any) -> None:
        self._keywords = keywords

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {**handler(schema), **self._keywords}


class _NumberOrText:
    """Tells the OpenAPI description that a field takes a number, or text with a unit."""

    def __init__(self, number: dict[str, Any], pattern: str, example: str) -> None:
        text = {"type": "string", "pattern": pattern, "maxLength": LONGEST_TEXT, "examples": [example]}
        self._forms = number, text

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        parsed = handler(schema)
        if handler.mode == "serialization":
            return parsed
        bounds = {name: value for name, value in parsed.items() if name != "type"}
        return {"anyOf": list(map(dict, self._forms)), **bounds}


_AMOUNT = {"type": "number", "minimum": 0, "maximum": LARGEST}
_RATE = {"type": "number", "minimum": 1 / 128, "maximum": MIB}
_PRIORITY = {"type": "integer", "minimum": 0, "maximum": 100}

Text = Annotated[str, AfterValidator(_utf8)]
CString = Annotated[Text, AfterValidator(_no_nul), SchemaHints(pattern=r"^[^\x00]*$")]
Count = Annotated[int, BeforeValidator(_no_bool)]
Size = Annotated[int, BeforeValidator(parse_size), _NumberOrText(_AMOUNT, SIZE_TEXT, "1G")]
Rate = Annotated[float, BeforeValidator(parse_rate), _NumberOrText(_RATE, RATE_TEXT, "10M")]
Duration = Annotated[float, BeforeValidator(parse_duration), _NumberOrText(_AMOUNT, DURATION_TEXT, "10m")]
Priority = Annotated[int, BeforeValidator(parse_priority), _NumberOrText(_PRIORITY, PRIORITY_TEXT, "normal")]


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name[:64].lower(), names, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"the names are: {', '.join(names)}"


def _cause(error: Mapping[str, Any]) -> str:
    if error["type"] == "missing":
        return "is required"
    # Behind a validator, pydantic speaks of text as of a list of items.
    if error["type"] == "too_short" and error.get("input") == "":
        return "is empty"
    if error["type"] == "too_long" and isinstance(error.get("input"), str):
        return f"is longer than {error['ctx']['max_length']:,} characters"
    return str(error["msg"]).removeprefix("Value error, ")


def describe(errors: Iterable[Mapping[str, Any]]) -> str:
    """Join pydantic's errors into one line, without the input, which may be large or secret."""
    problems = []
    for error in errors:
        place = ".".join(str(part)[:64] for part in error["loc"] if part not in _NO_PLACES)
        problems.append(f"{place}: {_cause(error)}" if place else _cause(error))
    more = len(problems) - _PROBLEMS_SHOWN
    return "; ".join(problems[:_PROBLEMS_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def _fail_fast(schema: Any) -> None:
    """Have each list in a core schema stop at its first wrong item, however many follow."""
    if isinstance(schema, dict):
        if schema.get("type") == "list":
            schema["fail_fast"] = True
        schema = [value for name, value in schema.items() if name not in ("default", "metadata")]
    if isinstance(schema, list | tuple):
        for each in schema:
            _fail_fast(each)


class RequestModel(BaseModel):
    """A document that a user writes: an unknown field is an error that suggests the nearest name."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        _fail_fast(schema := handler(source))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, fields: Any) -> Any:
        if not isinstance(fields, Mapping):
            return fields
        fields = cls._prepare(dict(fields))
        known = cls.names()
        for name, value in fields.items():
            if name not in known:
                raise ValueError(f"unknown field {name!r:.70}; {suggest(str(name), known)}")
            if isinstance(value, dict) and len(value) > _MOST_KEYS:
                raise ValueError(f"{name} has {len(value):,} entries, which is too many")
        return fields

    @classmethod
    def names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def _prepare(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidRequest(describe(error.errors())) from None

    @classmethod
    def parse_given(cls, fields: Mapping[str, Any]) -> Self:
        """Like `parse`, where None asks for the default."""
        return cls.parse({name: value for name, value in fields.items() if value is not None})

    def request_body(self) -> dict[str, Any]:
        """Only what was given, so that the server's defaults hold."""
        return self.model_dump(mode="json", exclude_unset=True, by_alias=True)
