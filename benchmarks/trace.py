"""Lists where a profiled update spent its time.

python -m jaxllm.train --config=... --config.train.profile_step=5
python -m benchmarks.trace RUN_DIR/profile
"""

import sys
from collections import Counter
from pathlib import Path

from jax.profiler import ProfileData

_CONTAINERS = ("while", "call", "conditional", "command_buffer")


def summary(folder: Path, rows: int = 60) -> str:
    planes = list(ProfileData.from_file(str(max(folder.rglob("*.xplane.pb")))).planes)
    planes = [plane for plane in planes if plane.name == "/device:GPU:0"] or planes
    time, calls = Counter[str](), Counter[str]()
    spans = []
    for event in (event for plane in planes for line in plane.lines for event in line.events):
        stats = dict(event.stats)
        if "hlo_op" in stats and not event.name.startswith(_CONTAINERS):
            name = f"{stats['hlo_module']} {stats['hlo_op']} {event.name[:60]}"
            time[name] += int(event.duration_ns)
            calls[name] += 1
            spans += [event.start_ns, event.end_ns]
    lines = [f"{time.total() / 1e6:9.2f} ms busy, of {(max(spans) - min(spans)) / 1e6:.2f} ms"]
    lines += [f"{ns / 1e6:9.2f} ms {calls[name]:5}x {name}" for name, ns in time.most_common(rows)]
    return "\n".join(lines)


if __name__ == "__main__":
    print(summary(Path(sys.argv[1])))
