"""Files whose content is never copied. Only a hash of them is kept, so they cannot be put back."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase, translate
from pathlib import Path
from unicodedata import normalize

from flowtape._recorder.project import claude_home, home_folder
from flowtape._recorder.workspace.claude_settings import read_settings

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


def private_files(
    root: Path, environment: Mapping[str, str], cwd: Path | None = None
) -> Callable[[str], object]:
    """Return a test for paths that look like secrets, or that Claude Code is told not to read.

    The rules of each folder from `cwd` up to `root` count. Raise InputError if some cannot be read.
    """
    # At any depth, and with all below it: too wide only keeps less content.
    denied = {
        f"(?:.*/)?{translate(normalize(form, glob + below))}"
        for glob in _denied(root, (cwd or root).resolve(), environment)
        for below in ("", "/*")
        for form in ("NFC", "NFD")
    }
    return re.compile("|".join([_SECRET_NAMES, *denied]), re.DOTALL).fullmatch


def _denied(root: Path, cwd: Path, environment: Mapping[str, str]) -> Iterator[str]:
    folders = {root, *(each for each in (cwd, *cwd.parents) if each.is_relative_to(root.resolve()))}
    names = ("settings.json", "settings.local.json")
    project = [folder / ".claude" / name for folder in sorted(folders) for name in names]
    # A home folder that cannot be entered is another user's, as in some containers.
    for path in filter(os.path.isfile, (*project, claude_home(environment) / "settings.json")):
        for rule in read_settings(path).get("permissions", {}).get("deny", ()):
            if found := isinstance(rule, str) and _RULE.fullmatch(rule.strip()):
                for glob in {found[1], *_from_root(found[1], root, environment)}:
                    glob = _ANY_FOLDER.sub("", glob, 1).removesuffix("/").replace("**/", "*")
                    # A character in another encoding could not be read, and may be any.
                    glob = glob.replace("\ufffd", "*")
                    yield glob if len(glob) <= _LONGEST_GLOB else glob[:_LONGEST_GLOB] + "*"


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
