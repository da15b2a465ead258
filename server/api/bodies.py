"""Reads the JSON bodies of every protocol."""

from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from radixserve.errors import RequestError
from radixserve.server.text.pins import control_seconds, retention_seconds

# All prompts of a request, times n. The scheduler holds a copy for each answer.
MAX_REQUEST_TOKENS = 2**22

T = TypeVar("T")
# A list that stops at its first bad entry: describing a million of them would take seconds.
Many = Annotated[list[T], Field(fail_fast=True)]


class Fields(BaseModel):
    """A JSON object. A null is the same as leaving the field out, and unknown fields are ignored."""

    # Fields that would change the answer and that we cannot honour, with the values at which they do not.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @classmethod
    def parse(cls, body: bytearray) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            raise _first_cause(error) from None

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        for name in cls.UNSUPPORTED:
            if name in given and not cls._is_neutral(name, given[name]):
                raise RequestError(f"{name} is not supported. Leave it out.", name)
        return given

    @classmethod
    def _is_neutral(cls, name: str, value: Any) -> bool:
        return value in cls.UNSUPPORTED[name]


class PinFields(Fields):
    """The two ways to pin a whole prompt."""

    cache_control: Any = None
    prompt_cache_retention: str | None = None

    def cache_ttl(self) -> float | None:
        asked = control_seconds(self.cache_control), retention_seconds(self.prompt_cache_retention)
        return max(filter(None, asked), default=None)


class SamplingFields(Fields):
    """Those that OpenAI's routes and SGLang's spell as SamplingParams does."""

    UNSUPPORTED: ClassVar = dict.fromkeys(
        ["custom_logit_processor", "lora_path", "stop_regex", "structural_tag"], ("", [])
    )

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | Many[str] = []
    stop_token_ids: Many[int] = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    n: int = 1
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None

    def sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SamplingFields.model_fields}


def by_type(default: str | None = None, *, or_text: bool = False, **kinds: type[Fields]) -> BeforeValidator:
    """Reads an object as the class that its `type` names, and refuses any other type by name."""

    def read(value: Any) -> Any:
        if or_text and isinstance(value, str):
            return value
        if not isinstance(value, dict):
            raise PydanticCustomError("object", "Input should be an object")
        kind = value.get("type") or default
        if not isinstance(kind, str) or kind not in kinds:
            problem = f"The type {kind!r:.60} is not supported" if kind else "The type is missing"
            raise PydanticCustomError(
                "type", "{problem}. Use {kinds}", {"kinds": " or ".join(kinds), "problem": problem}
            )
        return kinds[kind].model_validate(value)

    return BeforeValidator(read)


def text_as(field: str, **others: str) -> BeforeValidator:
    """Lets a string stand for a list of one object, which has it in `field`."""
    return BeforeValidator(lambda value: [{field: value, **others}] if isinstance(value, str) else value)


def _first_cause(error: ValidationError) -> RequestError:
    """Of a union's members, the one that got furthest tells most."""
    errors = error.errors(include_input=False)
    alike = (each for each in errors if each["loc"][:1] == errors[0]["loc"][:1])
    first = max(alike, key=lambda each: len(each["loc"]))
    if isinstance(cause := first.get("ctx", {}).get("error"), RequestError):
        return cause
    # The names of a union's members are no part of the path to a field.
    path = [part for part in map(str, first["loc"]) if part not in ("str", "int", "bool") and "[" not in part]
    return RequestError(f"{'.'.join(path) or 'The body'}: {first['msg']}.", path[0] if path else None)
