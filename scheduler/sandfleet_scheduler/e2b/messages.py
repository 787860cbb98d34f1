"""The base of E2B's requests."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from sandfleet.errors import InvalidRequest
from sandfleet.models.spec.validation import describe


class Message(BaseModel):
    """A field that is not declared is refused by name, unless it is null or empty and so asks for nothing."""

    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, val_json_bytes="base64", frozen=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        known = {each for name, field in cls.model_fields.items() for each in (name, field.alias)}
        if unknown := [name for name in given.keys() - known if given[name] not in ([], {}, "")]:
            raise ValueError(f"Sandfleet does not support {min(unknown)!r:.80}")
        return given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body or b"{}")
        except ValidationError as error:
            raise InvalidRequest(describe(error.errors())) from None
