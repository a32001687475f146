import planner
from planner.report.figure_files import saved_figure
from planner.report.figures import plot_arena
from tests.support.problems import deep_step


def test_the_map_of_a_large_arena(gates, tmp_path):
    trace = deep_step(gates.size(100_000, 4000))
    plan = planner.solve(trace, "first-fit")

    def draw():
        with saved_figure(tmp_path / "arena.svg") as figure:
            plot_arena(figure.add_subplot(), trace, plan)

    _, seconds = gates.ours(draw, rounds=2)
    assert (tmp_path / "arena.svg").stat().st_size < 2**21
    gates.show(f"a map of {len(trace.buffers):,} buffers: {seconds:.1f} s")
