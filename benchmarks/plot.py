"""Draw docs/speed.svg from results.json."""

import json
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
ROWS = {
    "8 nodes, capped S3, objects": ("capped_origin[objects-8]", "s5cmd"),
    "8 nodes, capped S3, one tar": ("capped_origin[tar-8]", "s5cmd"),
    "3 nodes, capped S3, objects": ("capped_origin[objects-3]", "s5cmd"),
    "3 nodes, capped S3, one tar": ("capped_origin[tar-3]", "s5cmd"),
    "1 node, far S3, one tar": ("far_store[tar]", "s5cmd 64"),
    "1 node, far S3, small objects": ("far_store[small]", "s5cmd 256"),
    "1 node, 5 ms per open": ("five_ms_per_open", "cp -r"),
    "1 node, S3 objects": ("small_objects_from_s3", "s5cmd"),
    "1 node, small files": ("small_files", "cp -r"),
    "1 node, large files": ("large_files", "cp"),
    "1 node, tar of small files": ("a_tar_of_small_files", "tar -x"),
}
LEFT, WIDTH, ROW = 200, 380, 40


def bar(y, seconds, longest_s, name, colour):
    length = WIDTH * seconds / longest_s
    return (
        f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="14" fill="{colour}"/>'
        f'<text x="{LEFT + length + 6:.1f}" y="{y + 11}">{name}, {seconds:.1f} s</text>'
    )


results, parts = json.loads((HERE / "results.json").read_text()), []
for label, (case, peer) in ROWS.items():
    if case in results:
        ours, theirs = (median(results[case][name]) for name in ("nodestage", peer))
        y, longest_s = 34 + ROW * len(parts), max(ours, theirs)
        bars = bar(y, ours, longest_s, "nodestage", "#1f6fb2") + bar(
            y + 16, theirs, longest_s, peer, "#b0b0b0"
        )
        parts.append(f'<text x="10" y="{y + 19}">{label}</text>{bars}')
(HERE.parent / "docs/speed.svg").write_text(
    f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{40 + ROW * len(parts)}" '
    'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>\n'
    '<text x="10" y="20" font-weight="bold">Time to stage: shorter is better; each pair has its '
    "own scale</text>\n" + "\n".join(parts) + "\n</svg>\n"
)
