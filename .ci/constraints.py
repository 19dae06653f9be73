"""Print constraints.txt: a pin for each package that this Python has installed."""

from importlib.metadata import distributions

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

HEADER = """\
# The tested versions, which `make setup` installs. `make constraints` writes this file from .venv.
# They were resolved on Python 3.11. A release that has dropped 3.10 is pinned only from 3.11 on."""

pins = {}
for package in distributions():
    has_3_10 = "3.10.99" in SpecifierSet(package.metadata.get("Requires-Python", ""))
    marker = "" if has_3_10 else '; python_version >= "3.11"'
    # Without a local label such as +cpu, a pin admits every build of that version.
    pins[canonicalize_name(package.name)] = f"=={Version(package.version).public}{marker}"

print(HEADER)
for name in sorted(pins.keys() - {"llmconv", "pip"}):
    print(name + pins[name])
