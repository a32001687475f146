"""The checker finds each wait that is left out, and passes a program that has them all."""

from contextlib import nullcontext

import pytest

from tests.stand_in.fixture import uses_real_gpu

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(uses_real_gpu(), reason="a GPU keeps no log")

from tests.stand_in import ordering  # noqa: E402


def double(x):
    return x * 2


def round_trip(left_out, kernel):
    """Sends a tensor to the host, uses its block for another, and fetches it back."""
    main, link = torch.cuda.current_stream(), torch.cuda.Stream()
    source, host = torch.ones(1024, device="cuda"), torch.empty(1024, pin_memory=True)
    kernel(source)

    def wait(name, stream, other):
        if name != left_out:
            stream.wait_stream(other)

    with ordering.checked() as entries:
        x = kernel(source)
        wait("made", link, main)
        with torch.cuda.stream(link):
            host.copy_(x, non_blocking=True)
        wait("sent", main, link)
        del x
        kernel(source)
        back = torch.empty_like(source)
        wait("freed", link, main)
        with torch.cuda.stream(link):
            back.copy_(host, non_blocking=True)
        wait("fetched", main, link)
        kernel(back)
    assert {"send", "fetch"} < {entry.label for entry in entries}


def leave_out_each_wait(kernel):
    round_trip(None, kernel)
    for left_out, message in {
        "made": "send on .* reads 4096 bytes .* which writes",
        "sent": "writes 4096 bytes .* for send on .* which reads",
        "freed": "fetch on .* writes 4096 bytes .* which writes",
        "fetched": "reads 4096 bytes .* for fetch on .* which writes",
    }.items():
        with pytest.raises(ordering.RaceError, match=message):
            round_trip(left_out, kernel)


def leave_out_each_wait_around_triton():
    leave_out_each_wait(torch.compile(double))


@pytest.mark.parametrize("dry", [False, True])
def test_each_missing_wait_is_found(on_stand_in, dry):
    on_stand_in(leave_out_each_wait, torch.sin, dry=dry)
    on_stand_in(leave_out_each_wait_around_triton, dry=dry)


def poll(event):
    while not event.query():
        pass


WAITS = {
    "the event": lambda link, before, after: after.wait(),
    "the event, by the host": lambda link, before, after: after.synchronize(),
    "the event, by polling": lambda link, before, after: poll(after),
    "the stream, by the host": lambda link, before, after: link.synchronize(),
    "the device": lambda link, before, after: torch.cuda.synchronize(),
}
NO_WAITS = {
    "an earlier event": lambda link, before, after: before.wait(),
    "another stream": lambda link, before, after: torch.cuda.current_stream().synchronize(),
    "one look at the event": lambda link, before, after: after.query(),
}


@pytest.mark.cuda(dry=True)
def test_what_counts_as_waiting():
    link, host = torch.cuda.Stream(), torch.ones(1024).pin_memory()
    for name, wait in (WAITS | NO_WAITS).items():
        verdict = pytest.raises(ordering.RaceError) if name in NO_WAITS else nullcontext()
        x = torch.empty(2048, device="cuda")
        with verdict, ordering.checked():
            with torch.cuda.stream(link):
                before = link.record_event()
                x[:1024].copy_(host, non_blocking=True)
            wait(link, before, link.record_event())
            x[1024:].zero_()
            x[1023:] + 1


@pytest.mark.cuda(dry=True)
def test_a_block_that_the_allocator_holds_back_is_not_reused():
    link, host = torch.cuda.Stream(), torch.ones(1024).pin_memory()
    with ordering.checked():
        x = torch.ones(1024, device="cuda")
        link.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(link):
            host.copy_(x, non_blocking=True)
        x.record_stream(link)
        address = x.data_ptr()
        del x
        assert torch.ones(1024, device="cuda").data_ptr() != address
