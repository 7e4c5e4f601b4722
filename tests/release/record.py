"""Pins a release: writes its interface, its results and stored objects to a new folder here.

Run it once for each release, with a build of that release, and commit the folder:

    PYTHONPATH=<the release> python tests/release/record.py

The tests hold the code to every such folder, so none is ever rewritten. 0.1.0 is commit 5c3cd59.
"""

import json
from pathlib import Path

import release_interface
import release_results
import release_stored

import torchops


def write_json(path: Path, entries: dict) -> None:
    lines = [f"  {json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    pins = {
        "signatures": release_interface.signatures(),
        "commands": release_interface.commands(),
        "schemas": release_interface.schemas(),
        "results": {name: release_results.run(name, "cpu") for name in release_results.CASES},
        "stored": {
            name: release_results.digest(release_stored.use(name, value))
            for name, value in release_stored.objects().items()
        },
    }
    folder = Path(__file__).parent / torchops.__version__
    (folder / "stored").mkdir(parents=True)
    for name, entries in pins.items():
        write_json(folder / f"{name}.json", entries)
    for name, value in release_stored.objects().items():
        for suffix in (".pickle", ".pt"):
            release_stored.save(value, folder / "stored" / f"{name}{suffix}")
    print(f"Pinned {Path(torchops.__file__).parent} in {folder}")


if __name__ == "__main__":
    main()
