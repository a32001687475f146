"""The back end that Dynamo calls, and what runs in place of each graph that it compiles.

A graph has up to three forms: as `torch.compile` makes it, cut at its heads, and with its rowwise
regions in loops. The policy picks one before any of the graph has run.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import GraphModule

from planner.formats.loading import collector_paused
from planner.pytorch_internals import compiler, eager
from planner.recording.pytorch.operators import tensors_in
from planner.training.inductor import workspaces
from planner.training.inductor.programs import build_program, in_parts
from planner.training.policy import COMPILED_LOSS_COPIES, EAGER_LOSS_COPIES, Outlook
from planner.training.rewrites import heads
from planner.training.rewrites.mutations import saving_old_values
from planner.training.rewrites.splitting import in_loops
from planner.training.runtime.calls import Call, active_call, out_of_memory
from planner.training.step.plans import alone
from planner.training.step.program import Program

Form = Literal["plain", "cut", "loops"]
_LARGER = 1.125  # a plan for inputs this much larger serves, so few lengths are ever planned for
_MOST_SIZES = 64


@dataclass(frozen=True, eq=True)
class Backend:
    """Compiled kernels do not depend on the budget, so equal back ends share Dynamo's cache."""

    inner: compiler.Backend
    first: Form = "plain"
    __name__ = "planner"

    def __hash__(self) -> int:
        return hash(self.first)

    def __call__(self, module: GraphModule, examples: list[Any]) -> Callable[..., Any]:
        # Blocks that differ only in what Dynamo guards on, such as a layer's index, share a graph.
        key = compiler.signature_of(module, examples)
        known = [graph for graph in _graphs.get(key, ()) if graph.backend == self]
        if not known:
            known = [
                Graph(self, compiler.Traced(module, examples), not compiler.ends_at_break(module))
            ]
            known[0].compile_now(module, examples)
            if key:
                _graphs.setdefault(key, weakref.WeakSet()).add(known[0])
        return _calling(known[0])


_graphs: dict[Any, "weakref.WeakSet[Graph]"] = {}


def _calling(graph: "Graph") -> Callable[..., Any]:
    return lambda *args: graph(*args)


@dataclass
class Choice:
    """What a session runs for one graph at one size."""

    form: Form
    sizes: tuple[int, ...]
    unsplit: Program | None = None  # the plain form's, if it was built
    base: Program | None = None
    program: Program | None = None
    parts: int = 0
    is_final: bool = False  # no other form does better
    plain: tuple[int, int] | None = None  # what the step would have taken had it not been cut


class _DeclinedError(Exception):
    """The form that was tried does not fit. None of it has run."""


class Graph:
    def __init__(
        self, backend: Backend, traced: compiler.Traced, is_last: bool, may_cut: bool = True
    ) -> None:
        self.backend, self._traced, self.is_last = backend, traced, is_last
        self.heads = heads.find_heads(traced.module) if may_cut else None
        self._sizes = [at for at, e in enumerate(traced.examples) if isinstance(e, torch.SymInt)]
        self._forms: dict[Any, Callable[..., Any]] = {}
        self._guards: dict[Form, Callable[[Sequence[Any]], bool]] = {}

    def compile_now(self, module: GraphModule, examples: list[Any]) -> None:
        """While Dynamo can still add guards, unless the plain form is known not to be wanted."""
        call, hints = (
            active_call(),
            [compiler.size_hint(e) if isinstance(e, torch.SymInt) else e for e in examples],
        )
        form = self._first_form(call, hints) if call else self.backend.first
        if form == "cut" and compiler.can_wait(module):
            return
        form = self.backend.first
        self._forms[form] = self._compiled(form, module, examples, call)

    def __call__(self, *args: Any) -> Any:
        if (call := active_call()) is None:
            return self._form(self.backend.first, args, None)(*args)
        call.current_step(args)
        choice = self._choice(call, args)
        while True:
            function = self._form(choice.form, args, call)
            if choice.form == "cut":
                call.step.plain = call.step.plain or choice.plain
                with call.deferring():
                    return function(*args)
            call.choice = choice
            try:
                with eager.without_saving_hooks(), eager.without_any_function_mode():
                    return function(*args)
            except _DeclinedError:
                continue

    def _choice(self, call: Call, args: Sequence[Any]) -> Choice:
        choices: dict[Any, Choice] = call.session.choices.setdefault(self, {})
        sizes = tuple(args[at] for at in self._sizes)
        if sizes not in choices:
            if larger := [other for other in choices if _is_near(sizes, other)]:
                sizes = min(larger)
            else:
                if len(choices) >= _MOST_SIZES:
                    del choices[next(iter(choices))]
                choices[sizes] = Choice(self._first_form(call, args), sizes)
        return choices[sizes]

    def _first_form(self, call: Call, args: Sequence[Any]) -> Form:
        policy = call.session.policy
        if not self.heads or not policy.may_split:
            return self.backend.first
        elements = self.heads.elements(self._traced.examples, args)
        if self.heads.is_exposed:
            size = 4 * elements * (EAGER_LOSS_COPIES if self.is_last else COMPILED_LOSS_COPIES)
            if not policy.budget.is_share and policy.defers_logits(call.step.outlook(), size):
                return "cut"
        is_hopeless = (
            not policy.budget.is_share
            and elements * self.heads.itemsize > call.step.outlook().free > 0
        )
        return "cut" if policy.split or is_hopeless else "plain"

    def _form(self, form: Form, args: Sequence[Any], call: Call | None) -> Callable[..., Any]:
        traced, key = self._traced, form
        if form in self._guards and not self._guards[form](args):
            key = form, *(args[at] for at in self._sizes)  # type: ignore[assignment]
        if key not in self._forms and form == "cut":
            assert self.heads
            self._forms[key] = heads.cut(
                traced, self.heads, lambda piece: Graph(self.backend, piece, False, False)
            )
        elif key not in self._forms:
            with (
                eager.without_modes(),
                traced.resumed(key != form),
                torch.set_grad_enabled(torch.is_grad_enabled()),
            ):
                examples = list(traced.examples if key == form else args)
                self._forms[key] = self._compiled(
                    form, copy.deepcopy(traced.module), examples, call
                )
            if key == form:
                self._guards[form] = traced.guard()
                return self._form(form, args, call)
        return self._forms[key]

    def _compiled(
        self, form: Form, module: GraphModule, examples: list[Any], call: Call | None
    ) -> Any:
        inner, rewrites = self.backend.inner, [saving_old_values()]
        if form == "loops":
            rewrites.append(
                in_loops(compiler.without_tuning(inner) if compiler.is_inductor(inner) else None)
            )

        def replace(compiled: compiler.Compiled) -> tuple[compiler.Boxed, compiler.Boxed]:
            passes = _Passes(self, compiled)
            return compiled.forward.aligning(passes.forward), passes.backward

        pads = call is None or call.step.has_room(4 * compiler.largest_bytes(module))
        with eager.without_saving_hooks(), eager.without_any_function_mode():
            return compiler.compile_and_replace(inner, module, examples, replace, rewrites, pads)

    def logits_elements(self, choice: Choice) -> int:
        args: list[Any] = [None] * len(self._traced.examples)
        for at, size in zip(self._sizes, choice.sizes, strict=True):
            args[at] = size
        return self.heads.elements(self._traced.examples, args) if self.heads else 0


def _is_near(sizes: Sequence[int], planned: Sequence[int]) -> bool:
    pairs = zip(sizes, planned, strict=True)
    return all(size == other or size <= other <= size * _LARGER for size, other in pairs)


class _Passes:
    """What AOTAutograd runs for one form of a graph."""

    def __init__(self, graph: Graph, compiled: compiler.Compiled) -> None:
        self._graph, self._compiled = weakref.proxy(graph), compiled
        self._programs: dict[Any, Program] = {}

    def forward(self, args: list[Any]) -> Sequence[Any]:
        if (call := active_call()) is None:
            return self._compiled.forward.run(args)
        with eager.running_kernels():
            step, choice = call.step, call.choice
            if not (choice.program and step.expects(choice.program)):
                self._choose(call, choice, args)
            run, results = step.enter(choice.program, args)
            # Autograd saves this in place of each tensor, and gives it to the backward pass.
            token = torch.empty(0, device="cpu")
            token.untyped_storage().planned = step, run  # type: ignore[attr-defined]
        return [token if result is ... else result for result in results]

    def backward(self, args: list[Any]) -> Sequence[Any]:
        code, saved = self._compiled.backward, self._compiled.saved
        assert code
        tokens = tensors_in(args[:saved])[:1]
        step, run = (
            getattr(tokens[0].untyped_storage(), "planned", (None, None))
            if tokens
            else (None, None)
        )
        if step is None:
            return code.run(args)

        def planned(args: list[Any]) -> Sequence[Any]:
            tangents = args[saved:]
            args.clear()
            try:
                return step.backward(run, tangents)  # type: ignore[no-any-return]
            except torch.OutOfMemoryError as error:
                raise out_of_memory(step) from error

        with eager.running_kernels():
            return code.aligning(planned)(args)

    def _choose(self, call: Call, choice: Choice, args: Sequence[Any]) -> None:
        """Sets the choice's program, or changes its form and raises _DeclinedError."""
        session, step = call.session, call.step
        step.settle()
        with collector_paused(), eager.without_modes():
            if choice.base is None:
                sizes = [a.shape if isinstance(a, torch.Tensor) else a for a in args]
                tensors = ((at, a) for at, a in enumerate(args) if isinstance(a, torch.Tensor))
                watched = [at for at, tensor in tensors if step.log.is_shared(tensor)]
                if (key := repr((session.device, sizes, watched))) not in self._programs:
                    if len(self._programs) >= _MOST_SIZES:
                        del self._programs[next(iter(self._programs))]
                    self._programs[key] = build_program(
                        self._compiled, args, session.device, watched
                    )
                choice.base = self._measured(call, self._programs[key], args)
            outlook = self._outlook(call, choice.unsplit or choice.base, args)
            if choice.form == "loops":
                self._choose_parts(call, choice, outlook)
            else:
                choice.program = choice.base
                if session.policy.may_split and not choice.is_final:
                    self._consider_others(call, choice, outlook)

    def _outlook(self, call: Call, program: Program, args: Sequence[Any]) -> Outlook:
        rows = program.activation_rows
        beside = alone(program).plain_trace.live_bytes + 4 * rows * call.head_width
        if self._graph.heads and self._graph.heads.is_exposed:
            beside += 4 * self._graph.logits_elements(call.choice) * (not self._graph.is_last)
        outlook = call.step.outlook(program, call.repeats, beside)
        fetched = call.step.fetched_bytes(args) * (2 if call.is_in_block else 1)
        return outlook._replace(lean=outlook.lean + fetched)

    def _measured(self, call: Call, program: Program, args: Sequence[Any]) -> Program:
        guard, room = call.step.guard, None
        if guard.is_active and not program.is_split:
            room = self._outlook(call, program, args).budget - guard.refresh()
        elif guard.is_active:
            room = (guard.budget or 0) - guard.refresh()
        # Past the budget already, the step goes on only to learn its least, which must be right.
        found = workspaces.measured(
            program, call.session.device, room if room is None or room > 0 else None
        )
        return program.memo.setdefault(  # type: ignore[no-any-return]
            ("measured", *((k.workspace, k.loop) for k in found.forward + found.backward)), found
        )

    def _consider_others(self, call: Call, choice: Choice, outlook: Outlook) -> None:
        policy, graph, program = call.session.policy, self._graph, choice.base
        assert program
        own, free = alone(program), outlook.free
        is_unknown = policy.budget.is_share and not call.session.highest_plain
        knows_budget = (
            not is_unknown
            or (graph.is_last and not call.is_in_block)
            or call.repeats
            or graph.heads
        )
        if not knows_budget or (is_unknown and not program.backward):
            return
        fits, form = own.fits(free), None
        if graph.heads and graph.heads.is_exposed:
            copies = EAGER_LOSS_COPIES if graph.is_last else COMPILED_LOSS_COPIES
            beside = outlook._replace(plain=outlook.plain + own.kept_bytes)
            form = (
                "cut"
                if policy.defers_logits(beside, 4 * copies * graph.logits_elements(choice))
                else None
            )
        elif graph.heads:

            def overhead() -> float:
                added = own.added_cost(free)
                return 1.0 if added is None else added / max(own.plain_trace.cost, 1)

            logits = 4 * graph.logits_elements(choice)
            if policy.splits_head(outlook, logits, own.plain_trace.live_bytes, fits, overhead):
                form = "cut"
                if graph.is_last and not call.step.runs and not call.is_in_block:
                    choice.plain = call.step.plain_if_last(program)
        if form or not fits:
            choice.form, choice.unsplit = form or "loops", program  # type: ignore[assignment]
            choice.base = choice.program = None
            raise _DeclinedError

    def _choose_parts(self, call: Call, choice: Choice, outlook: Outlook) -> None:
        base, free = choice.base, outlook.free
        assert base
        if choice.program and alone(choice.program).fits(free):
            return
        loops = [kernel.loop for kernel in base.forward + base.backward if kernel.loop]

        def split(count: int) -> Program:
            if ("parts", count) not in base.memo:
                base.memo["parts", count] = in_parts(base, count, choice.unsplit)
            return base.memo["parts", count]  # type: ignore[no-any-return]

        count = call.session.policy.parts(
            max((loop.rows for loop in loops), default=1),
            free - outlook.sent,
            lambda count: max(loop.whole_bytes for loop in loops) // count,
            lambda count: count >= choice.parts and alone(split(count)).fits(free),
        )
        choice.program, choice.parts = split(count), count
        if (
            choice.unsplit
            and not alone(choice.program).fits(free)
            and alone(choice.unsplit).least_bytes <= alone(choice.program).least_bytes
        ):
            choice.form, choice.base, choice.is_final = "plain", choice.unsplit, True
            choice.program, choice.unsplit = choice.base, None
            raise _DeclinedError
