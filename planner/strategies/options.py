"""The `key=value,...` part of a strategy's text."""

from typing import Annotated, Any, Self

import msgspec
from msgspec import inspect

from planner.core.errors import InputError, quote, suggest
from planner.core.units import parse_bytes

ByteCount = Annotated[int, msgspec.Meta(ge=0, extra={"unit": "bytes"})]  # accepts `6GiB`


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """Subclass this with typed fields that have defaults. Override `parse` for another syntax."""

    @classmethod
    def parse(cls, text: str) -> Self:
        info = inspect.type_info(cls)
        assert isinstance(info, inspect.StructType)
        fields = {field.name: field.type for field in info.fields}
        values: dict[str, Any] = {}
        for item in filter(str.strip, text.split(",")):
            key, equals, value = (part.strip() for part in item.partition("="))
            name = key.replace("-", "_")
            if name not in fields:
                raise InputError(f"unknown option {quote(key)}; {suggest(key, fields)}")
            if not equals:
                raise InputError(f"write the option as {key}=VALUE")
            values[name] = _read_value(name, value, fields[name])
        try:
            return msgspec.convert(values, cls, strict=False)
        except msgspec.ValidationError as error:
            cause, _, name = str(error).replace("`", "").partition(" - at $.")
            cause = cause.lower().removesuffix(", got str")
            raise InputError(f"{name}={values[name]}: {cause}" if name else cause) from None

    @classmethod
    def describe(cls) -> str:
        """The options with their defaults, for `planner strategies`."""
        return ", ".join(
            f"{field.name}={'auto' if field.default is None else str(field.default).lower()}"
            for field in msgspec.structs.fields(cls)
        )


def _read_value(name: str, value: str, kind: inspect.Type) -> Any:
    if isinstance(kind, inspect.UnionType) and kind.includes_none:
        return None if value == "auto" else _read_value(name, value, kind.types[0])
    if isinstance(kind, inspect.Metadata) and (kind.extra or {}).get("unit") == "bytes":
        return parse_bytes(value)
    if isinstance(kind, inspect.LiteralType) and value not in kind.values:
        raise InputError(f"unknown {name} {quote(value)}; {suggest(value, map(str, kind.values))}")
    return value
