"""The base of every request's body, and the parsing of JSON into one. An error names the first wrong key."""

from collections.abc import Collection
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError, from_json

from optimum_gen.params import MAX_PRIORITY, MIN_PRIORITY
from optimum_gen.server.errors import ApiError, KeyNames, unsupported, without_client_text
from optimum_gen.server.settings import MAX_END_STRING_LENGTH, MAX_END_STRINGS, MAX_JSON_ITEMS

EndStrings = Annotated[list[Annotated[str, Field(max_length=MAX_END_STRING_LENGTH)]], Field(max_length=MAX_END_STRINGS)]
Priority = Annotated[int, Field(ge=MIN_PRIORITY, le=MAX_PRIORITY)]


class Body(BaseModel):
    """A JSON object with strict types: neither `true` nor `"1"` is a number. Each route judges its unknown keys."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _read_as_json_schema_does(cls, given: Any) -> Any:
        """Null means the default, and 2.0 is a whole number."""
        if not isinstance(given, dict):
            return given
        whole = {key: int(value) for key, value in given.items() if isinstance(value, float) and value.is_integer()}
        return {key: value for key, value in given.items() if value is not None} | whole

    @field_validator("*")
    @classmethod
    def _fits_64_bits(cls, value: Any) -> Any:
        if isinstance(value, int) and not -(2**63) <= value < 2**64:
            raise PydanticCustomError("too_large", "Input should fit in 64 bits")
        return value

    @property
    def other_keys(self) -> dict[str, Any]:
        return self.model_extra or {}

    def require_known(self, label: str, ignored: Collection[str] = ()) -> None:
        """Refuse unknown keys, unless they are empty, as in an earlier answer that is sent back as it came."""
        for key, value in self.other_keys.items():
            if value and key not in ignored:
                raise unsupported(f"{label}.{key[:80]}", label.partition("[")[0].partition(".")[0])

    def trimmed(self: "AnyBody", *spent: str) -> "AnyBody":
        """A copy without the unknown keys and the `spent` ones, to save memory while the request waits."""
        return self.model_construct(**{key: getattr(self, key) for key in type(self).model_fields if key not in spent})


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(kind: type[AnyBody], data: bytes, token_ids: int = 0) -> AnyBody:
    """The body that `data` holds. `token_ids` is how many of them a valid body can hold."""
    if has_too_many_items(data, token_ids):
        besides = f", besides {token_ids} token ids" if token_ids else ""
        message = f"The body has more JSON keys and values than the limit of {MAX_JSON_ITEMS}{besides}."
        raise ApiError(message, status=413, code="body_too_large")
    try:
        given = from_json(data)  # unlike the json module, it refuses lone surrogates and deep nesting
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.", reason="The body is not valid JSON.") from error
    if not isinstance(given, dict):
        raise ApiError("The body must be a JSON object.")
    return validate(kind, given, KeyNames())


def validate(kind: type[AnyBody], given: dict[str, Any], names: KeyNames) -> AnyBody:
    """The body with these keys and values."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        outer, *inner = first["loc"]
        key = names[str(outer)]
        path = key + "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in inner)
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        reason = f"{path}: " + without_client_text(f"{problem}.")
        raise ApiError(f"{path}: {problem}.", key, reason=reason) from error


def has_too_many_items(data: bytes, token_ids: int = 0) -> bool:
    """Whether JSON has too many keys and values, found by counting.

    Parsed, `[[],[],...]` takes 25 times its size, and stops every thread meanwhile.
    """
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = unescaped.count(b'"') // 2
    if strings > MAX_JSON_ITEMS:
        return True
    outside = b"".join(unescaped.split(b'"')[::2])
    containers = outside.count(b"[") + outside.count(b"{")
    return strings + containers > MAX_JSON_ITEMS or outside.count(b",") > MAX_JSON_ITEMS + token_ids
