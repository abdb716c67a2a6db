"""Reads a JSON body into typed fields, and names the first key that is wrong."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from optimum_gen.server.errors import ApiError
from optimum_gen.server.settings import MAX_END_STRING_LENGTH, MAX_END_STRINGS

EndStrings = Annotated[list[Annotated[str, Field(max_length=MAX_END_STRING_LENGTH)]], Field(max_length=MAX_END_STRINGS)]


class Body(BaseModel):
    """Strict, so `true` is no number and `"1"` is none either. Each route decides what its unknown keys mean."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    @property
    def other_keys(self) -> dict[str, Any]:
        return self.model_extra or {}


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(kind: type[AnyBody], data: bytes) -> AnyBody:
    try:
        given = from_json(data)  # unlike the json module, it refuses lone surrogates and deep nesting
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from error
    if not isinstance(given, dict):
        raise ApiError("The body must be a JSON object.")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        key, *inner = first["loc"]
        place = str(key) + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in inner)
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise ApiError(f"{place}: {problem}.", str(key)) from error
