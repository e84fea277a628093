"""Write the source of Python's standard library as Parquet shards with a `text` column."""

import argparse
import sysconfig
from pathlib import Path

import pyarrow
import pyarrow.parquet

SHARD_CHARACTERS = 100_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path(__file__).parent / "runs/corpus"
    )
    parser.add_argument("--shards", type=int, default=100)
    args = parser.parse_args()
    library = Path(sysconfig.get_path("stdlib"))
    modules = sorted([*library.glob("*.py"), *library.glob("*/*.py")])
    text = "".join(path.read_text(errors="replace") for path in modules)
    args.folder.mkdir(parents=True, exist_ok=True)
    for number, start in enumerate(range(0, len(text), SHARD_CHARACTERS)[: args.shards]):
        table = pyarrow.table({"text": text[start : start + SHARD_CHARACTERS].split("\n\n\n")})
        pyarrow.parquet.write_table(table, args.folder / f"part-{number:04d}.parquet")


if __name__ == "__main__":
    main()
