"""How large a table may be, and a quick refusal of one that is larger or would not fit in memory."""

import sys
from pathlib import Path

from corral.errors import CorralError

MAX_ROWS = 100_000_000
MAX_COLUMNS = 100_000
MAX_CELLS = 2_000_000_000
MAX_CLASSES = 10_000

# A cell as text, as float64 and as float32 features, all held at once.
_BYTES_PER_CELL = 28
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def check_size(n_rows: int, n_columns: int, *, bytes_per_cell: int = _BYTES_PER_CELL) -> None:
    """Refuse a table past the limits, or one that needs more memory than is available."""
    table = f"{n_rows:,} rows × {n_columns:,} columns"
    if n_rows > MAX_ROWS or n_columns > MAX_COLUMNS or n_rows * n_columns > MAX_CELLS:
        raise CorralError(
            f"A table may have {MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells, but this "
            f"one has {table}. Fit on a sample of the rows, or on fewer columns."
        )
    check_memory(n_rows * n_columns * bytes_per_cell, f"A table of {table}")


def check_classes(n_classes: int, name: str) -> None:
    """Refuse a target with more classes than the limit."""
    if n_classes > MAX_CLASSES:
        raise CorralError(
            f"A target may have {MAX_CLASSES:,} classes, but {name!r} has {n_classes:,}. Check that it is "
            "the right column, merge rare classes, or pass --task regression if it holds amounts."
        )


def check_memory(n_bytes: int, what: str) -> None:
    """Refuse to start on `what` if it needs more memory than is available."""
    available = available_memory()
    if available is not None and n_bytes > available:
        raise CorralError(
            f"{what} needs about {n_bytes / 1e6:,.0f} MB of memory, but {available / 1e6:,.0f} MB is "
            "available. Fit on a sample of the rows or on fewer columns, or allow more memory."
        )


def available_memory() -> int | None:
    """Bytes left under the tightest of the machine, the cgroup and `ulimit`; None except on Linux."""
    if sys.platform != "linux":
        return None
    import resource

    room = _cgroup_room()
    machine = _counters(Path("/proc/meminfo"))
    if "MemAvailable" in machine:
        room.append(1024 * (machine["MemAvailable"] + machine.get("SwapFree", 0)))
    process = _counters(Path("/proc/self/status"))
    for kind, usage in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room.append(limit - 1024 * process.get(usage, 0))
    return max(0, min(room)) if room else None


def _cgroup_room() -> list[int]:
    """Room in this process's cgroup and each above it, in version 2 or 1. File cache counts as room."""
    room = []
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_file, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        own = Path(group.lstrip("/"))
        for folder in (_CGROUPS / controllers / part for part in (own, *own.parents)):
            if (limit := _read(folder / limit_file).strip()).isdigit():
                room.append(int(limit) - _counters(folder / "memory.stat").get(used, 0))
    return room


def _counters(path: Path) -> dict[str, int]:
    lines = (line.replace(":", " ").split() for line in _read(path).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
