"""The race's results as a table, and the targets that they miss."""

from statistics import fmean

from planner.core.units import format_bytes

PLAIN = "torch.compile"
# Budgets that are a share of a rival's peak.
SHARES = {"half": (PLAIN, 0.5), "below-activation-budgets": ("activation-budget-0", 0.96)}
MOST_TIMES_AS_LONG_AT_HALF = 1.10


def planned_name(against):
    return f"planner.compile against {against}"


def table(results):
    on_gpu = results["setting"]["on_gpu"]
    speeds = (f"{way} {speed / 1e9:.1f} GB/s" for way, speed in results["link"].items())
    where = (
        f"Measured on an {results['setting']['device']}"
        if on_gpu
        else "On the stand-in, with estimated times"
    )
    heads = ["Workload", "Contender", "Budget", "Peak", "Reserved", "Repeated FLOPs"]
    heads += ["Step" if on_gpu else "Estimated step", "Added time", "`overhead`", "Its error"]
    rows = [heads, ["---"] * len(heads)]
    for workload, entries in results["workloads"].items():
        for name, entry in entries.items():
            budget = format_bytes(entry["budget"]) if entry["budget"] else ""
            cells = [workload, name + ", split" * bool(entry.get("is_split")), budget]
            cells += _figures(entry, entries[PLAIN], on_gpu)
            rows.append(cells + [""] * (len(heads) - len(cells)))
    return "\n".join(
        [
            f"{where}. The link: {', '.join(speeds)}.",
            "",
            *(f"| {' | '.join(row)} |" for row in rows),
        ]
    )


def _figures(entry, plain, on_gpu):
    if "error" in entry:
        return [entry["error"].partition(":")[0]]
    peak = entry["process_peak" if entry["budget"] else "steady_peak"]
    cells = [format_bytes(peak), format_bytes(entry["reserved"])]
    if "error" in plain:
        return cells
    added = entry["seconds"] / plain["seconds"] - 1
    cells += [
        f"{entry['flops'] / plain['flops'] - 1:.1%}",
        f"{entry['seconds'] * 1e3:.1f} ms",
        f"{added:.1%}",
    ]
    if (overhead := entry["overhead"]) is not None:
        cells += [f"{overhead:.1%}", f"{100 * (overhead - added):+.1f} points" if on_gpu else ""]
    return cells


def misses(results):
    """Only a GPU's times are held to a target."""
    found, at_half, on_gpu = [], [], results["setting"]["on_gpu"]
    for workload, entries in results["workloads"].items():
        for name, entry in entries.items():
            against = name.removeprefix(planned_name(""))
            if "error" in entry:
                found.append(f"{workload}, {name}: {entry['error']}")
            elif entry["budget"] and entry["process_peak"] > entry["budget"]:
                excess = entry["process_peak"] - entry["budget"]
                found.append(f"{workload}, {name}: {excess} bytes over its budget")
            elif on_gpu and against == "half":
                at_half.append(entry["seconds"] / entries[PLAIN]["seconds"])
            elif (
                on_gpu
                and against not in (name, PLAIN, *SHARES)
                and entry["seconds"] >= entries[against]["seconds"]
            ):
                found.append(f"{workload}, {name}: no faster than that rival")
    if at_half and fmean(at_half) > MOST_TIMES_AS_LONG_AT_HALF:
        found.append(f"half the memory takes {fmean(at_half):.2f} times as long, on average")
    return found
