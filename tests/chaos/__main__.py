"""Run seeded trials on one back end. Exits 1 if any went wrong, and keeps those trials' logs."""

import argparse
import collections
import json
import sys
import tempfile
from pathlib import Path

import conftest  # noqa: F401  # keeps the developer's servers and credentials out

from chaos.campaign import Campaign
from chaos.scenarios import FAULTS, STREAMS, draw
from chaos.sites import SITES
from nodestage.system.files import remove_tree


def _seeds(text):
    spans = [[int(end) for end in span.split("-")] for span in text.split(",")]
    return [seed for span in spans for seed in range(span[0], span[-1] + 1)]


def _arguments():
    parser = argparse.ArgumentParser(prog="bin/chaos", description=__doc__)
    parser.add_argument("kind", choices=SITES)
    parser.add_argument("seeds", type=_seeds, help="a trial for each, such as 1-100 or 7,12")
    parser.add_argument("--at-once", type=int, default=4, help="trials side by side")
    parser.add_argument("--fault", choices=[*FAULTS, "none"], help="in place of each seed's own")
    parser.add_argument("--trainer", action="store_true", help="the built-in trainer; local only")
    parser.add_argument("--stream", choices=STREAMS, help="stream the data in every trial")
    parser.add_argument("--record", type=Path, help="append a line of JSON for each trial")
    parser.add_argument("--list", action="store_true", help="only say what the seeds stand for")
    return parser.parse_args()


def main():
    args = _arguments()
    scenarios = [
        draw(args.kind, seed, args.fault, args.trainer, args.stream) for seed in args.seeds
    ]
    if args.list:
        return print(*scenarios, sep="\n")

    def report(record):
        lines = [f"{record['trial']}: {record['outcome']} ({record['took_s']} s)"]
        lines += [f"    WRONG: {problem}" for problem in record["problems"]]
        print("\n".join(lines), flush=True)
        if args.record:
            with args.record.open("a") as file:
                file.write(json.dumps(record) + "\n")

    folder = Path(tempfile.mkdtemp(prefix="nodestage-chaos-"))
    with Campaign(args.kind, folder) as campaign:
        unbroken = campaign.run([draw(args.kind, 0, "none", args.trainer)], 1, report)
        records = [] if unbroken[0]["problems"] else campaign.run(scenarios, args.at_once, report)
        leaks = list(campaign.leaks())
    counts = collections.Counter("WRONG" if r["problems"] else r["outcome"] for r in records)
    print(*(f"WRONG: {leak}" for leak in leaks), dict(counts), sep="\n")
    if leaks or counts["WRONG"] or not records:
        return f"The logs are in {folder}"
    remove_tree(folder)


if __name__ == "__main__":
    sys.exit(main())
