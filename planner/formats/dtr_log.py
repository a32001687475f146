"""Operator logs of the Dynamic Tensor Rematerialization prototype: one JSON object a line."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from planner.core.errors import InputError, quote
from planner.core.records import BufferRecord, OpRecord, tabulate
from planner.core.trace import Trace
from planner.formats import typed_json
from planner.formats.files import InputFile
from planner.formats.reader import Reader

Line = dict[str, Any]


class _Log:
    """Follows names to tensors and tensors to storages, counting references as PyTorch did."""

    def __init__(self, text: bytes) -> None:
        self.line_number = 0
        self.lines = self._parse(text)
        self.buffers: list[BufferRecord] = []
        self.ops: list[OpRecord] = []
        self.storage_of: list[int] = []
        self.tensor_of: dict[str, int] = {}
        self.versions: Counter[str] = Counter()
        self.tensor_references: Counter[int] = Counter()
        self.storage_references: Counter[int] = Counter()
        self.constants: set[int] = set()
        self.output_kind = "activation"

    def _parse(self, text: bytes) -> Iterator[Line]:
        lines = [
            (number, typed_json.parse(line, number))
            for number, line in enumerate(text.splitlines(), start=1)
            if line.strip()
        ]
        starts = (
            at + 1
            for at, (_, line) in enumerate(lines)
            if isinstance(line, dict) and line.get("ANNOTATION") == "START"
        )
        for number, line in lines[next(starts, 0) :]:
            self.line_number = number
            if not isinstance(line, dict):
                raise self.fault("expected a JSON object")
            yield line

    def fault(self, cause: str) -> InputError:
        return InputError(f"line {self.line_number}: {cause}")

    def field(self, line: Line, key: str, kind: type = str) -> Any:
        if not isinstance(line.get(key), kind):
            raise self.fault(f"{key} is missing or is not a {kind.__name__}")
        return line[key]

    def number(self, line: Line, key: str, least: int = 0) -> int:
        try:
            value = int(str(line.get(key)))
        except ValueError:
            raise self.fault(f"{key} {quote(line.get(key))} is not a whole number") from None
        if not least <= value < 2**63:
            raise self.fault(f"{key} {quote(value)} is negative or overflows 64 bits")
        return value

    def following(self, instruction: str, name: str, least: int = 0) -> int:
        """The number on the next line, which must be this instruction about this name."""
        line = next(self.lines, None)
        if line is None:
            raise self.fault(f"the log is cut off before the {instruction} of {quote(name)}")
        if (line.get("INSTRUCTION"), line.get("NAME")) != (instruction, name):
            raise self.fault(f"expected the {instruction} of {quote(name)}")
        return self.number(line, instruction, least)

    def tensor(self, name: object) -> int:
        if not isinstance(name, str) or name not in self.tensor_of:
            raise self.fault(f"{quote(name)} is used before it is defined")
        return self.tensor_of[name]

    def argument(self, arguments: list[int], index: object) -> int:
        if not isinstance(index, int) or not 0 <= index < len(arguments):
            raise self.fault(f"there is no argument {quote(index)}")
        return arguments[index]

    def count(self, tensor: int, change: int) -> None:
        storage = self.storage_of[tensor]
        self.tensor_references[tensor] += change
        self.storage_references[storage] += change
        if storage not in self.constants:
            freed = self.storage_references[storage] <= 0
            self.buffers[storage].end = len(self.ops) if freed else None

    def define(self, name: str, buffer: BufferRecord, base: int | None = None) -> int:
        version = self.versions[name]
        self.versions[name] += 1
        buffer.id = f"{name}#{version}" if version else name
        tensor = self.tensor_of[name] = len(self.buffers)
        self.buffers.append(buffer)
        self.storage_of.append(tensor if base is None else self.storage_of[base])
        self.count(tensor, +1)
        return tensor

    def begin_op(self, line: Line) -> tuple[OpRecord, list[int]]:
        name = self.field(line, "NAME")
        arguments = [self.tensor(argument) for argument in self.field(line, "ARGS", list)]
        op = OpRecord(name, [self.buffers[t].id for t in arguments], cost=self.number(line, "TIME"))
        self.ops.append(op)
        return op, arguments

    def annotate(self, line: Line) -> None:
        if line.get("ANNOTATION") == "BACKWARD":
            self.output_kind = "gradient"

    def constant(self, line: Line) -> None:
        name = self.field(line, "NAME")
        self.constants.add(len(self.buffers))
        start = len(self.ops) or None
        self.define(name, BufferRecord(name, self.following("MEMORY", name), start=start))

    def call(self, line: Line) -> None:
        op, arguments = self.begin_op(line)
        for name in map(str, self.field(line, "RESULT", list)):
            size, alias = self.following("MEMORY", name), self.following("ALIAS", name, least=-1)
            if alias < 0:
                tensor = self.define(name, BufferRecord(name, size, self.output_kind))
            else:
                base = self.argument(arguments, alias)
                tensor = self.define(name, BufferRecord(name, view_of=self.buffers[base].id), base)
            op.outputs.append(self.buffers[tensor].id)

    def mutate(self, line: Line) -> None:
        """As in the DTR paper, an in-place operator makes a fresh copy of the whole storage."""
        op, arguments = self.begin_op(line)
        for index in self.field(line, "MUTATE", list):
            size = self.buffers[self.storage_of[self.argument(arguments, index)]].size
            name = line["ARGS"][index]
            self.count(self.tensor(name), -1)
            op.outputs.append(
                self.buffers[self.define(name, BufferRecord(name, size, self.output_kind))].id
            )

    def copy(self, line: Line) -> None:
        tensor = self.tensor_of[self.field(line, "DST")] = self.tensor(line.get("SRC"))
        self.count(tensor, +1)

    def copy_from(self, line: Line) -> None:
        self.count(self.tensor(line.get("DST")), -1)
        self.copy(line)

    def release(self, line: Line) -> None:
        if self.field(line, "NAME") in self.tensor_of:
            self.count(self.tensor(line["NAME"]), -1)

    def read(self) -> None:
        handlers = {
            "ANNOTATE": self.annotate,
            "CONSTANT": self.constant,
            "CALL": self.call,
            "MUTATE": self.mutate,
            "COPY": self.copy,
            "COPY_FROM": self.copy_from,
            "RELEASE": self.release,
        }
        for line in self.lines:
            instruction = self.field(line, "INSTRUCTION")
            if instruction not in handlers:
                raise self.fault(f"unexpected instruction {quote(instruction)}")
            handlers[instruction](line)
        if not self.ops:
            raise self.fault("the log ends before its first operator")
        for tensor, references in self.tensor_references.items():
            self.buffers[tensor].keep = references > 0


def _read(file: InputFile, device: str | None) -> Trace:
    log = _Log(file.utf8())
    log.read()
    source = {"recorder": "dtr-prototype", "costs": "measured"}
    return Trace(*tabulate(log.buffers, log.ops), name=file.name, source=source)


def _recognises(file: InputFile) -> bool:
    return "INSTRUCTION" in file.json_keys


READER = Reader("DTR logs", _recognises, _read)
