#!/usr/bin/env python3
"""Times every rule and type on a rate-limited drive, against what its bytes allow."""

import itertools

from harness import make_parser, print_table, run_json
from throttle import Rates, throttled

RULES = ("adamw", "adam", "momentum", "sgd", "adagrad", "lion")
TYPES = (("bf16", "bf16"), ("f16", "f16"), ("f8_e4m3", "bf16"), ("bf16", "f32"), ("f32", "f32"))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--params", default="40M")
    args = parser.parse_args()
    rates = Rates()
    cells: dict[str, list[str]] = {rule: [] for rule in RULES}
    for rule, (weights, gradients) in itertools.product(RULES, TYPES):
        with throttled({args.dir: rates}):
            result = run_json(
                *(args.swapline, "bench", "step", "--json", f"--dir={args.dir}", "--memory=20MiB"),
                *(f"--params={args.params}", f"--steps={args.rounds}", f"--rule={rule}"),
                *(f"--dtype={weights}", f"--gradient-dtype={gradients}"),
            )
        read, written = result["read_bytes_per_param"], result["written_bytes_per_param"]
        allowed = 1e9 * max(read / rates.read, written / rates.write)
        share = f"{read:.1f} + {written:.1f} B, {allowed / result['ns_per_param']:.2f}"
        cells[rule].append(share if written > 0.1 else "no state")
    header = ["", *(" / ".join(types) for types in TYPES)]
    print_table(header, [[rule, *row] for rule, row in cells.items()])


if __name__ == "__main__":
    main()
