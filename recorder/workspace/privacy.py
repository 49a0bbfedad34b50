"""Files whose content is never copied. Only a hash of them is kept, so they cannot be put back."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase, translate
from pathlib import Path
from unicodedata import normalize

from flowtape._recorder.project import claude_home, home_folder
from flowtape._recorder.reading import read_file

_SECRET_NAMES = (
    r"(?i:(?:.*/)?(?:\.env(?!\.(?:example|sample|template)$)(?:\.[^/]*)?|\.envrc|[^/]*\.env"
    r"|\.(?:netrc|npmrc|pypirc|pgpass|htpasswd|git-credentials)|id_(?:rsa|dsa|ecdsa|ed25519)"
    r"|\.?(?:secrets?|credentials?)(?:\.(?:json|ya?ml|toml|ini|txt))?"
    r"|[^/]*\.(?:pem|key|p12|pfx|jks|keystore|kdbx|tfvars|tfstate)|\.(?:ssh|aws|gnupg)/.*))"
)
_RULE = re.compile(r"Read\((.+)\)")
_ANY_FOLDER = re.compile(r"(?:\./|/|\*\*/)*")
# Translating a glob can take time by the square of its length.
_LONGEST_GLOB = 256


def private_files(root: Path, environment: Mapping[str, str]) -> Callable[[str], object]:
    """Return a test for paths that look like secrets, or that Claude Code is told not to read."""
    # At any depth, and with all below it: too wide only keeps less content.
    denied = {
        f"(?:.*/)?{translate(normalize(form, glob + below))}"
        for glob in _denied(root, environment)
        for below in ("", "/*")
        for form in ("NFC", "NFD")
    }
    return re.compile("|".join([_SECRET_NAMES, *denied]), re.DOTALL).fullmatch


def _denied(root: Path, environment: Mapping[str, str]) -> Iterator[str]:
    project = (root / ".claude" / name for name in ("settings.json", "settings.local.json"))
    for path in (*project, claude_home(environment) / "settings.json"):
        for rule in _deny_rules(path):
            if found := isinstance(rule, str) and _RULE.fullmatch(rule.strip()):
                for glob in {found[1], *_from_root(found[1], root, environment)}:
                    glob = _ANY_FOLDER.sub("", glob, 1).removesuffix("/").replace("**/", "*")
                    # A character in another encoding could not be read, and may be any.
                    glob = glob.replace("\ufffd", "*")
                    yield glob if len(glob) <= _LONGEST_GLOB else glob[:_LONGEST_GLOB] + "*"


def _deny_rules(path: Path) -> list[object]:
    """Neither the file's encoding nor one odd rule may cost the other rules."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        content = read_file(path, 4 << 20)
        settings = json.loads(content.decode(json.detect_encoding(content), "replace"))
        return list(settings["permissions"]["deny"])
    return []


def _from_root(glob: str, root: Path, environment: Mapping[str, str]) -> Iterator[str]:
    """`//` starts an absolute path, and `~/` one at home. Yield its part below `root`."""
    if glob.startswith(("//", "~/")):
        whole = Path(glob[1:]) if glob[0] == "/" else home_folder(environment) / glob[2:]
        for place in {root, root.resolve()}:
            for depth, part in enumerate(whole.parts):
                if "**" in part or depth == len(place.parts):
                    yield "/".join(whole.parts[depth:])
                    break
                name = place.parts[depth]
                if name != part and not fnmatchcase(name, part[:_LONGEST_GLOB]):
                    break
            else:
                # It denies the whole folder, or one above it.
                yield "*"
