"""Read and write the values that release 0.2.0 produced, which the tests in this directory compare against.

Each test module records its own file when it is run as a script with that release installed, for example
`python -m tests.compatibility.test_seeded_outputs`. Existing entries are never overwritten. To change a value on
purpose, edit its entry and describe the change in CHANGELOG.md.
"""

import json
from pathlib import Path

PIN_DIRECTORY = Path(__file__).parent.parent / "fixtures" / "pins-0.2.0"


def read_pins(name):
    """Return the entries of `name`.json, or an empty dictionary if that file does not exist yet."""
    path = PIN_DIRECTORY / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def add_pins(name, entries):
    """Add the `entries` that `name`.json lacks. One line per entry keeps diffs readable."""
    merged = entries | read_pins(name)
    lines = [f"{json.dumps(key)}: {json.dumps(merged[key])}" for key in sorted(merged)]
    (PIN_DIRECTORY / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
