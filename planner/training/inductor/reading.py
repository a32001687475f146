"""From the Python code that a back end generated to kernels, by running it on fake tensors."""

import ast
import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from planner.core.errors import InputError, quote
from planner.pytorch_internals.compiler import DEPENDS_ON_DATA, WRITES, Code, tree_leaves
from planner.pytorch_internals.dispatch import storage_key
from planner.recording.pytorch.operators import tensors_in
from planner.training.inductor.effects import Effects, GeneratedKernel, Listener
from planner.training.step.program import Kernel, Value
from planner.training.tensors import allocated_bytes, card_of, key_of

_STORAGE = re.compile(r"\b_s(\d+)\b")
_DESCRIPTOR = re.compile(r"TensorDescriptor|tma_descriptor$")

Template = str | tuple["Template", ...]  # an expression in which `_s7` stands for storage 7


@dataclass
class _Storage:
    value: str  # the variable that holds its present contents
    is_input: bool = False
    allocation: str | None = None  # the expression that allocates it, until a kernel has used it


def _refusal(what: str) -> InputError:
    return InputError(f"planner.compile cannot plan {what}")


class Reader:
    """Reads the forward code of a graph, and then its backward code. Use it in a fake mode."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.gpu: int | None = None
        self.listener = Listener(card_of(device))
        self.values: dict[str, Value] = {}
        self.namespace: dict[str, Any] = {}  # what the kernels' code refers to
        self.updates: dict[int, list[str]] = {}  # the inputs that a kernel writes, by its place
        self.random_devices: dict[int, torch.device] = {}
        self.kernels: list[Kernel] = []
        self._storages: list[_Storage] = []
        self._by_key: dict[int, tuple[int, Any]] = {}  # holding each storage keeps its key unique

    def new_value(self, value: Value) -> str:
        name = f"_v{len(self.values)}"
        self.values[name] = value
        return name

    def new_input(self, fake: Any, is_input: bool = True) -> tuple[Template, Any]:
        """A storage that the caller provides, as the template and the fake that stand for it."""
        template = self._new_storage(fake)
        self._storages[-1].is_input = is_input
        return template, fake

    def render(self, template: Template) -> str:
        return _STORAGE.sub(lambda found: self._storages[int(found[1])].value, _text(template))

    def value_behind(self, fake: Any) -> str | None:
        storage = self._storage_of(fake) if isinstance(fake, torch.Tensor) else None
        return storage.value if storage else None

    def read(
        self, code: Code, prefix: str, arguments: Sequence[tuple[Template, Any]]
    ) -> list[tuple[Template, Any]]:
        """Adds the kernels of `code`, and gives the template and the fake of each result."""
        tree = ast.parse(code.source)
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        self._functions = {node.name: node for node in functions if node in tree.body}
        self._code, self._prefix = code, prefix
        self._stand_ins = {**code.namespace, **self._stand_ins_for(tree)}
        self._scheduled: list[str] | None = None  # what Inductor says that the next kernel writes
        self.listener.read_only = {
            key_of(fake)
            for at, (_, fake) in enumerate(arguments)
            if isinstance(fake, torch.Tensor) and at not in code.mutated
        }
        entry = next(node for node in functions if node.name in ("call", "forward"))
        results = self._read_function(entry, arguments)
        for template, _ in results:
            self._allocate_unwritten(template)
        return results

    def _read_function(
        self, function: Any, arguments: Sequence[tuple[Template, Any]]
    ) -> list[tuple[Template, Any]]:
        body, names = function.body, [argument.arg for argument in function.args.args[1:]]
        if function.name != "forward":  # Inductor's, which begins by unpacking a list
            header = body[0].targets[0].elts if arguments else []
            body, names = body[2 if arguments else 0 :], [name.id for name in header]
        self._templates = dict(zip(names, (template for template, _ in arguments), strict=True))
        self._fakes = dict(zip(names, (fake for _, fake in arguments), strict=True))
        *statements, returned = self._flattened(body)
        for statement in statements:
            self._read_statement(statement)
        assert isinstance(returned, ast.Return)
        parts = returned.value.elts if isinstance(returned.value, ast.Tuple | ast.List) else []
        return [self._result(part) for part in parts]

    def _inline(self, target: ast.expr, function: ast.FunctionDef, arguments: str) -> None:
        """A second function of the same code, as a tuned product or a repeated region is."""
        templates, fakes = self._templates, self._fakes
        given = list(zip(templates[arguments], fakes[arguments], strict=True))
        results = self._read_function(copy.deepcopy(function), given)
        self._templates, self._fakes = templates, fakes
        if isinstance(target, ast.Name):
            templates[target.id], fakes[target.id] = map(tuple, zip(*results, strict=True))
        else:
            for name, result in zip(target.elts, results, strict=True):  # type: ignore[attr-defined]
                templates[name.id], fakes[name.id] = result

    def hand_over(self, results: Sequence[Template], renaming: bool, also: Sequence[str]) -> None:
        """The kernel that ends a pass. With `renaming`, results get new names, so that a repeat
        never relies on a tensor that the caller is free to change."""
        storages = self._storages_in(tuple(results))
        reads = tuple(dict.fromkeys([*(storage.value for storage in storages), *also]))
        overwrites = {}
        for storage in storages:
            if renaming and not storage.is_input and self.values[storage.value].shape is not None:
                old, storage.value = storage.value, self.new_value(self.values[storage.value])
                overwrites[storage.value] = old
        # A result gains a reference to the backward pass, which must not refer back to it.
        lines = [f"results = {self.render(tuple(results))}"]
        lines += [f"{name} = {name}.detach()" for name in overwrites]
        self.kernels.append(
            Kernel("return", "\n".join(lines), reads, tuple(overwrites), overwrites, once=True)
        )

    def _stand_ins_for(self, tree: ast.Module) -> dict[str, Any]:
        def allocator(device: str) -> Any:
            return lambda shape, strides, dtype: torch.empty_strided(
                shape,
                strides,
                dtype=dtype,
                device=f"cuda:{self.gpu}" if device == "cuda" else device,
            )

        stand_ins: dict[str, Any] = {
            "empty_strided_cpu": allocator("cpu"),
            "empty_strided_cpu_pinned": allocator("cpu"),
            "empty_strided_cuda": allocator("cuda"),
            "reinterpret_tensor": lambda base, shape, strides, offset=0: base.as_strided(
                shape, strides, base.storage_offset() + offset
            ),
            "copy_if_misaligned": lambda tensor: tensor,
            "get_raw_stream": lambda index: 0,
        }
        for node in tree.body:
            match node:
                case ast.Assign(
                    [ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile")))
                ):
                    texts = (n.value for n in ast.walk(node) if isinstance(n, ast.Constant))
                    source = max((text for text in texts if isinstance(text, str)), key=len)
                    stand_ins[name] = GeneratedKernel(
                        name, source, self._code.namespace.get(name), self.listener
                    )
        return stand_ins

    def _flattened(self, body: list[ast.stmt]) -> Iterator[ast.stmt]:
        for statement in body:
            match statement:
                case ast.With([ast.withitem(ast.Call(guard, [ast.Constant(int(index))]))]) if (
                    ast.unparse(guard).endswith("cuda._DeviceGuard")
                ):
                    if self.gpu not in (None, index):
                        raise _refusal("a graph that runs on several GPUs")
                    self.gpu = index
                    yield from self._flattened(statement.body)
                case ast.Delete() | ast.Pass() | ast.Assign(value=ast.Constant(None)):
                    pass  # frees, which the plan decides anew
                case ast.Expr(ast.Call(ast.Attribute(attr="set_device"))):
                    pass
                case ast.Assign(value=ast.Call(ast.Name(name))) if name in self._functions:
                    yield statement
                case ast.Assign([ast.Name()]) | ast.Expr() | ast.Return() | ast.Assert():
                    yield statement
                case ast.If(body=[ast.Raise()], orelse=[]):
                    yield statement
                case _:
                    line = ast.unparse(statement).partition("\n")[0]
                    raise _refusal(
                        f"a graph with control flow or streams of its own: {quote(line)}"
                    )

    def _run(self, node: ast.expr | ast.stmt, is_kernel_call: bool = False) -> tuple[Any, Effects]:
        self.listener.effects = effects = Effects(is_kernel_call=is_kernel_call)
        written = tensors_in(self._fakes.get(name) for name in self._scheduled or ())
        self.listener.scheduled_writes = (
            None if self._scheduled is None else set(map(key_of, written))
        )
        is_expression = isinstance(node, ast.expr)
        tree: Any = ast.Expression(node) if is_expression else ast.Module([node], [])  # type: ignore[arg-type, list-item]
        code = compile(tree, "<compiled graph>", "eval" if is_expression else "exec")
        try:
            with self.listener:
                return eval(code, self._stand_ins, self._fakes), effects
        except DEPENDS_ON_DATA:
            raise _refusal(
                f"a graph whose sizes depend on data, as at {quote(ast.unparse(node))}. Let the "
                "graph break there: leave fullgraph off, and Dynamo's capture_scalar_outputs and "
                "capture_dynamic_output_shape_ops"
            ) from None

    def _template_of(self, node: ast.AST) -> Template:
        """It edits the node, so run that first."""
        match node:
            case ast.Name(name) if name in self._templates:
                return self._templates[name]
            case ast.Subscript(ast.Name(name), ast.Constant(int(at))) if isinstance(
                self._templates.get(name), tuple
            ):
                return self._templates[name][at]
        for child in ast.walk(node):
            if not isinstance(child, ast.Name):
                continue
            if child.id in self._templates:
                child.id = f"({_text(self._templates[child.id])})"
            elif child.id in self._code.namespace:
                self.namespace[self._prefix + child.id] = self._code.namespace[child.id]
                child.id = self._prefix + child.id
        return ast.unparse(node)

    def _result(self, node: ast.expr) -> tuple[Template, Any]:
        fake, _ = self._run(node)
        return self._template_of(node), fake

    def _read_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(ast.Call(ast.Name(name))) if name.startswith("assert_"):
                self._add_check(self._template_of(statement))
            case ast.Assign([ast.Name(name)], ast.Constant(str(names))) if name == WRITES:
                self._scheduled = names.split()
            case ast.Assign([target], ast.Call(ast.Name(name), [ast.Name(arguments)])) if (
                name in self._functions
            ):
                self._inline(target, self._functions[name], arguments)
            case ast.Assign([ast.Name(name)], ast.List(parts)):
                results = [self._result(part) for part in parts]
                self._templates[name] = tuple(template for template, _ in results)
                self._fakes[name] = [fake for _, fake in results]
            case ast.Assign([ast.Name(name)], ast.Call() as call) if _DESCRIPTOR.search(
                _called(call)
            ):
                # A kernel reads or writes the tensor through it, so it is made where it is used.
                named = (getattr(node, "id", "") for node in ast.walk(call.args[0]))
                self._fakes[name] = self._fakes[next(n for n in named if n in self._fakes)]
                self._templates[name] = self._template_of(call)
            case ast.Assign([ast.Name(name)], expression):
                fake, effects = self._run(expression)
                allocates = isinstance(expression, ast.Call) and _is_allocation(expression)
                operands = self._operands(expression)
                template = self._template_of(expression)
                if allocates:
                    allocation, template = _text(template), self._new_storage(fake)
                    self._storages[-1].allocation = allocation
                elif effects.computes or self._describes_a_tensor(template, fake, expression):
                    _refuse_hidden_tensors(fake, expression, effects)
                    template = self._add_kernel(_text(template), effects, fake, operands)
                self._templates[name], self._fakes[name] = template, fake
            case _:
                node = statement.value if isinstance(statement, ast.Expr) else statement
                _, effects = self._run(node, is_kernel_call=True)
                self._add_kernel(_text(self._template_of(node)), effects, None, {})

    def _operands(self, expression: ast.expr) -> dict[int, Template]:
        """The tensors that an expression names, by their storages."""
        names = [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)]
        return {
            key_of(self._fakes[name]): self._templates[name]
            for name in reversed(names)
            if isinstance(self._fakes.get(name), torch.Tensor)
        }

    def _describes_a_tensor(self, template: Template, fake: Any, expression: ast.expr) -> bool:
        """As a size does. It becomes a value of its own, or it would keep the tensor alive."""
        is_plain = isinstance(expression, ast.Call) and not tensors_in([fake])
        return is_plain and any(
            self.values[storage.value].shape is not None for storage in self._storages_in(template)
        )

    def _add_check(self, template: Template) -> None:
        """Keeps Inductor's checks that a library's kernel gave what the next ones expect."""
        values = {storage.value for storage in self._storages_in(template)}
        made = {name for name in values if self.values[name].shape is not None}
        if self.kernels and made and made <= set(self.kernels[-1].makes):
            last = self.kernels[-1]
            reads = tuple(dict.fromkeys([*last.reads, *sorted(values - set(last.makes))]))
            self.kernels[-1] = replace(
                last, code=f"{last.code}\n{self.render(template)}", reads=reads
            )

    def _add_kernel(
        self, text: str, effects: Effects, result: Any, operands: dict[int, Template]
    ) -> Template:
        storages = self._storages_in(text)
        fresh = [storage for storage in storages if storage.allocation]
        lines, reads = [], [s.value for s in storages if not s.allocation]
        for storage in fresh:
            reads += [size.value for size in self._storages_in(storage.allocation or "")]
            lines.append(f"{storage.value} = {self.render(storage.allocation or '')}")
        makes, overwrites, updates = [storage.value for storage in fresh], {}, []
        written = {id(s): s for s in map(self._storage_of, effects.written) if s}
        for storage in written.values():
            if storage.is_input:
                updates.append(storage.value)
            elif not storage.allocation:
                old, storage.value = storage.value, self.new_value(self.values[storage.value])
                overwrites[storage.value] = old
        for storage in fresh:
            storage.allocation = None
        makes += overwrites

        def bind(part: Any, path: str) -> Template:
            if part is None:
                return "None"
            if isinstance(part, tuple | list):
                return tuple(bind(inner, f"{path}[{at}]") for at, inner in enumerate(part))
            key = key_of(part) if isinstance(part, torch.Tensor) else None
            if key in operands:  # an operator that works in place returns its operand
                return operands[key]
            template = self._new_storage(part)
            makes.append(self._storages[-1].value)
            lines.append(f"{makes[-1]} = {path}")
            return template

        call = self.render(text)
        if isinstance(result, tuple | list):
            lines.append(f"parts = {call}")
            template = bind(result, "parts")
            lines.append("del parts")
        else:
            before = len(lines)
            template = bind(result, call)
            if len(lines) == before:
                lines.append(call)

        at = len(self.kernels)
        if updates:
            self.updates[at] = updates
        if effects.random:
            drawn = tensors_in([*tree_leaves(result), *effects.written])
            devices = [tensor.device for tensor in drawn] or [self.device]
            self.random_devices[at] = self.device if self.device in devices else devices[-1]
        makes_tensors = any(self.values[name].shape is not None for name in makes)
        kernel = Kernel(
            effects.name or "size",
            "\n".join(lines),
            tuple(dict.fromkeys(reads)),
            tuple(makes),
            overwrites,
            cost=effects.cost,
            flops=effects.flops,
            once=effects.once or not makes_tensors,
            random=effects.random,
            workspace=effects.workspace,
            loop=effects.loop,
            probes=tuple(effects.probes),
            tuned=effects.tuned,
        )
        self.kernels.append(kernel)
        return template

    def _allocate_unwritten(self, template: Template) -> None:
        for at in map(int, _STORAGE.findall(_text(template))):
            if self._storages[at].allocation:
                self._add_kernel(f"_s{at}", Effects("empty"), None, {})

    def _new_storage(self, fake: Any) -> str:
        value = Value()
        if isinstance(fake, torch.Tensor):
            memory = fake.untyped_storage()
            is_new = storage_key(memory) not in self._by_key
            size = allocated_bytes(fake, self.device) if is_new else 0
            value = Value(size, tuple(fake.shape), str(fake.dtype).removeprefix("torch."))
            self._by_key.setdefault(storage_key(memory), (len(self._storages), memory))
        self._storages.append(_Storage(self.new_value(value)))
        return f"_s{len(self._storages) - 1}"

    def _storage_of(self, tensor: torch.Tensor) -> _Storage | None:
        found = self._by_key.get(key_of(tensor))
        return self._storages[found[0]] if found else None

    def _storages_in(self, template: Template) -> list[_Storage]:
        return [self._storages[int(at)] for at in dict.fromkeys(_STORAGE.findall(_text(template)))]


def _text(template: Template) -> str:
    if isinstance(template, str):
        return template
    return f"({''.join(f'{_text(part)}, ' for part in template)})"


def _refuse_hidden_tensors(value: Any, expression: ast.expr, effects: Effects) -> None:
    """An address, or an object around a tensor, would let a later kernel write it unseen."""
    is_plain = all(isinstance(part, int | float | None) for part in tree_leaves(value))
    if not effects.computes and (not is_plain or "data_ptr" in _called(expression)):
        raise _refusal(f"code that hands a tensor on as {quote(_called(expression))}")


def _called(expression: ast.expr) -> str:
    return ast.unparse(expression.func) if isinstance(expression, ast.Call) else ""


def _is_allocation(call: ast.Call) -> bool:
    """`empty_strided_cuda(...)`, which `.as_strided(...)` follows where the buffer is padded."""
    match call.func:
        case ast.Name(name):
            return name.startswith("empty_strided")
        case ast.Attribute(ast.Call() as inner, "as_strided"):
            return _is_allocation(inner)
    return False
