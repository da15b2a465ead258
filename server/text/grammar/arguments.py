"""The schema of a tool's arguments."""

from typing import Any, NamedTuple

from radixserve.server.text.chat import Tool
from radixserve.server.text.grammar.schema import Schema


class Parameter(NamedTuple):
    name: str
    schema: dict[str, Any]
    required: bool


class Arguments(Schema):
    """A tool's parameter schema. It always describes an object, which is empty if the tool takes nothing."""

    def __init__(self, tool: Tool) -> None:
        super().__init__(tool.parameters or {"properties": {}}, tool.strict)
        if self.root.setdefault("type", "object") != "object":
            raise ValueError("its type must be object")
        if self.root.get("properties") == {} and not self.root.get("required"):
            self.root.setdefault("additionalProperties", False)

    def shapes(self) -> list[list[Parameter]]:
        """Return the parameters of each alternative of the schema, for formats that write them one by one."""
        shapes = []
        for shape in self.alternatives(self.root):
            known, required = shape.get("properties", {}), shape.get("required", [])
            if not (isinstance(known, dict) and isinstance(required, list)):
                raise ValueError("properties must be an object, and required a list")
            parts: dict[str, Any] = known | {str(name): {} for name in required if str(name) not in known}
            shapes.append(
                [
                    Parameter(name, {} if part is True else part, name in required)
                    for name, part in parts.items()
                    if part is not False
                ]
            )
        if not all(isinstance(each.schema, dict) for shape in shapes for each in shape):
            raise ValueError("each property must be a schema")
        return shapes

    @property
    def free_form(self) -> bool:
        """Whether the schema names no parameter, but admits any."""
        return self.root.get("additionalProperties") is not False and not any(self.shapes())
