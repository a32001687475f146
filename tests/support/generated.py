"""Hypothesis strategies for valid traces, as dictionaries in the trace file's form."""

from hypothesis import strategies as st

from tests.support.traces import trace_of

SIZES = st.sampled_from([0, 1, 3, 8, 64, 64, 100, 100, 512, 1000, 4096])


def one_in(n):
    return st.integers(1, n).map(lambda drawn: drawn == n)


def as_trace(document):
    return trace_of(document["buffers"], document.get("ops", []), alignment=document["alignment"])


def _document(draw, buffers, **more):
    alignment = draw(st.sampled_from([1, 1, 8, 512]))
    return dict(format="planner-trace", version=1, alignment=alignment, buffers=buffers, **more)


@st.composite
def span_documents(draw, max_buffers=24):
    """Lifetimes alone, with views, kept buffers and external ones."""
    buffers = []
    for i in range(draw(st.integers(1, max_buffers))):
        start = draw(st.integers(-3, 20))
        buffer = {"id": f"b{i}", "start": start, "end": start + draw(st.integers(1, 10))}
        if buffers and draw(one_in(6)):
            buffer["view_of"] = draw(st.sampled_from(buffers))["id"]
        else:
            buffer["size"] = draw(SIZES)
            if draw(one_in(12)):
                buffer["external"] = True
        if draw(one_in(10)):
            buffer["keep"] = True
        buffers.append(buffer)
    return _document(draw, buffers)


class _Program:
    def __init__(self, draw):
        self.draw = draw
        self.buffers, self.ops = {}, []
        self.storage, self.sources = {}, []

    def add(self, **fields):
        name = f"b{len(self.buffers)}"
        self.buffers[name] = {"id": name, **fields}
        self.storage[name] = self.storage[fields["view_of"]] if "view_of" in fields else name
        return name

    def add_source(self):
        fields = {"start": len(self.ops)} if self.ops else {}
        if self.draw(one_in(5)):
            fields["external"] = True
        self.sources.append(self.add(size=self.draw(SIZES), **fields))

    def add_op(self):
        draw, names = self.draw, list(self.buffers)
        recent_or_any = st.sampled_from(names[-3:]) | st.sampled_from(names)
        inputs = draw(st.lists(recent_or_any, min_size=int(not draw(one_in(10))), max_size=3))
        op = {"name": f"op{len(self.ops)}", "inputs": inputs, "cost": draw(st.integers(0, 100))}
        op["outputs"] = []
        for _ in range(draw(st.sampled_from([1, 1, 1, 1, 2, 3, 0]))):
            shape = draw(st.sampled_from(["fresh", "fresh", "fresh", "view", "in-place"]))
            if shape == "fresh" or not inputs:
                output = self.add(size=draw(SIZES))
            elif shape == "view":
                output = self.add(view_of=draw(st.sampled_from(inputs + op["outputs"])))
            else:
                target = draw(st.sampled_from(inputs))
                output = self.add(
                    size=self.buffers[self.storage[target]]["size"], overwrites=target
                )
            op["outputs"].append(output)
        updatable = [name for name in inputs if self.storage[name] in self.sources]
        if updatable and draw(one_in(4)):
            op["updates"] = [draw(st.sampled_from(updatable))]
            op["repeat_skips_updates"] = draw(st.booleans())
        if draw(one_in(10)):
            op["recomputable"] = False
        self.ops.append(op)

    def add_frees(self):
        last_use = {}
        for index, op in enumerate(self.ops):
            last_use.update((self.storage[name], index) for name in op["inputs"] + op["outputs"])
        for name, buffer in self.buffers.items():
            if self.draw(one_in(10)):
                buffer["keep"] = True
            elif name in last_use and self.draw(one_in(3)):
                buffer["end"] = self.draw(st.integers(last_use[name] + 1, len(self.ops)))


@st.composite
def op_documents(draw, max_ops=20):
    """Operators with views, in-place writes, updates, late sources and run-once steps."""
    program = _Program(draw)
    for _ in range(draw(st.integers(1, 3))):
        program.add_source()
    for _ in range(draw(st.integers(1, max_ops))):
        program.add_op()
        if draw(one_in(8)):
            program.add_source()
        elif draw(one_in(8)):
            program.add(view_of=draw(st.sampled_from(list(program.buffers))))
    program.add_frees()
    return _document(draw, list(program.buffers.values()), ops=program.ops)


def documents():
    return op_documents() | span_documents()


def op_traces(max_ops=20):
    return op_documents(max_ops).map(as_trace)


def traces():
    return documents().map(as_trace)
