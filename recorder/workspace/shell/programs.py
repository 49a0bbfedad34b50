"""What each known program sees, given its arguments. None of the options listed here writes.

An option is listed as taking a value only if it must have one. Otherwise an option that writes
could pass as that value.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from flowtape._recorder.workspace.shell.getopt import Arguments, split
from flowtape._recorder.workspace.shell.git_commands import only_reads
from flowtape._recorder.workspace.shell.syntax import NotUnderstood, Word

Words = Sequence[Word]


@dataclass(frozen=True)
class Seen:
    """As `events.Access`, with paths as they were written."""

    read: Words = ()
    listed: Words = ()
    searched: Words = ()
    # Searched, leaving out what ignore files name.
    filtered: Words = ()
    everything: bool = False


_EVERYTHING = Seen(everything=True)
_HERE = (Word("."),)
_DIGITS = "0123456789"


def seen_by(name: str, words: Words, piped: bool) -> Seen:
    if name == "rg":
        return _rg(words, piped)
    if name not in _PROGRAMS:
        raise NotUnderstood
    return _PROGRAMS[name](words)


def _files(words: Words) -> Words:
    return [word for word in words if word.text != "-"]


def _reader(short: str, long: str, words: Words, harmless: bool = True) -> Seen:
    return Seen(read=_files(split(words, short, long, harmless=harmless).operands))


def _inspector(short: str, long: str, words: Words) -> Seen:
    """Times, owners and sizes on disk are in no snapshot."""
    split(words, short, long, harmless=True)
    return _EVERYTHING


def _echo(words: Words) -> Seen:
    return Seen(listed=[word for word in words if word.wildcard is not None])


def _printf(words: Words) -> Seen:
    # -v and %n set a variable, and so can %d in zsh.
    if not words or not re.fullmatch(r"(?!-)(?:[^%\\]|%[s%]|\\[nt])*", words[0].literal()):
        raise NotUnderstood
    return _echo(words)


def _tr(words: Words) -> Seen:
    for word in split(words, "cCdst").operands:
        word.literal()
    return Seen()


def _uniq(words: Words) -> Seen:
    files = split(words, "cdiuf:s:", "count repeated unique ignore-case").operands
    # The word after the input names the output, on macOS even if it looks like an option.
    if files and (len(files) > 1 or files[0] is not words[-1] or files[0].wildcard is not None):
        raise NotUnderstood
    return Seen(read=_files(files))


# Seds disagree on whether a slash in brackets ends an expression, so none may be there.
_REGEX = r"/(?:[^/\\\[\n]|\\.|\[\^?[^\]\[/\\^\n]+\])*+/"
_ADDRESS = rf"(?:\d+|\$|{_REGEX})"
_SED_COMMAND = (
    rf" *(?:{_ADDRESS}(?:, *(?:{_ADDRESS}|\+\d+))?)? *"
    rf"(?:[pdq=]|s{_REGEX}(?:[^/\\\n]|\\.)*+/[gp]*) *"
)
_SED_SCRIPT = re.compile(rf"(?:{_SED_COMMAND}(?:;|\Z))++".replace(" *", " *+"))


def _sed(words: Words) -> Seen:
    given = split(words, "nErse:", "quiet silent regexp-extended expression=")
    scripts = given.values("e expression")
    # On macOS the first operand is the script, unless an -e came before it.
    if scripts and given.operands and list(words[-len(given.operands) :]) != given.operands:
        raise NotUnderstood
    scripts = scripts or [_take_first(given)]
    if not all(_SED_SCRIPT.fullmatch(script.literal()) for script in scripts):
        raise NotUnderstood
    return Seen(read=_files(given.operands))


def _take_first(given: Arguments) -> Word:
    if not given.operands:
        raise NotUnderstood
    return Word(given.operands.pop(0).literal())


def _ls(words: Words) -> Seen:
    short, long = "1aACdmprRx", "all almost-all directory recursive group-directories-first"
    given = split(words, short + "cFgGhHiklLnosStu", f"{long} color classify", harmless=True)
    if given.options.keys() - {*short, *long.split()}:
        return _EVERYTHING
    return Seen(listed=given.operands or _HERE)


# How many values each takes.
_FIND_BY_NAME = {
    **dict.fromkeys(
        [
            "(",
            ")",
            "!",
            "-not",
            "-a",
            "-and",
            "-o",
            "-or",
            "-print",
            "-print0",
            "-prune",
            "-quit",
            "-depth",
        ],
        0,
    ),
    **dict.fromkeys(
        ["-name", "-iname", "-path", "-ipath", "-wholename", "-regex", "-iregex", "-type"], 1
    ),
    **dict.fromkeys(["-maxdepth", "-mindepth", "-regextype"], 1),
}
_FIND = {
    **_FIND_BY_NAME,
    **dict.fromkeys(["-empty", "-executable", "-readable", "-ls", "-follow"], 0),
    **dict.fromkeys(
        ["-size", "-mtime", "-mmin", "-newer", "-newermt", "-perm", "-user", "-printf"], 1
    ),
}


def _find(words: Words) -> Seen:
    starts = (n for n, word in enumerate(words) if word.text.startswith(("-", "(", "!")))
    first = next(starts, len(words))
    if any(folder.wildcard == 0 for folder in words[:first]):
        raise NotUnderstood
    by_name, expression = True, iter([word.literal() for word in words[first:]])
    for test in expression:
        if test not in _FIND or (_FIND[test] and next(expression, None) is None):
            raise NotUnderstood
        by_name &= test in _FIND_BY_NAME
    return Seen(listed=words[:first] or _HERE) if by_name else _EVERYTHING


_SEARCH_OPTIONS = """
    after-context= before-context= context= max-count= regexp= file= byte-offset count
    files-with-matches files-without-match fixed-strings ignore-case invert-match line-buffered
    line-number line-regexp no-filename no-messages null only-matching quiet text with-filename
    word-regexp
"""
_GREP_OPTIONS = """
    include= exclude= exclude-dir= binary-files= color colour basic-regexp extended-regexp
    perl-regexp recursive dereference-recursive silent
"""
_RG_OPTIONS = """
    glob= iglob= type= type-not= color= max-columns= max-depth= max-filesize= replace= sort=
    threads= case-sensitive column count-matches files follow heading hidden json multiline
    multiline-dotall no-config no-heading no-ignore no-ignore-vcs no-line-number pcre2 pretty
    max-columns-preview smart-case trim unrestricted vimgrep
"""


def _pattern_files(given: Arguments) -> Words:
    """Return the files that hold a search's patterns, and leave only paths in its operands."""
    if not given.has("e regexp f file files"):
        _take_first(given)
    return _files([Word(word.literal()) for word in given.values("f file")])


def _grep(words: Words) -> Seen:
    short = "abcEFGhHiIlLnoPqrRsvwxzZA:B:C:e:f:m:" + _DIGITS
    given = split(words, short, _SEARCH_OPTIONS + _GREP_OPTIONS, harmless=True)
    patterns = _pattern_files(given)
    # Links may lead anywhere.
    if given.has("R dereference-recursive"):
        return _EVERYTHING
    if given.has("r recursive"):
        return Seen(read=patterns, searched=_files(given.operands or _HERE))
    return Seen(read=[*patterns, *_files(given.operands)])


def _rg(words: Words, piped: bool) -> Seen:
    short = "0.abcFHiIlLnNopPqsSuUvwxA:B:C:d:e:f:g:j:m:M:r:t:T:"
    given = split(words, short, _SEARCH_OPTIONS + _RG_OPTIONS)
    patterns = _pattern_files(given)
    # rg drops the = of -f=name.
    if any(word.text.startswith("=") for word in patterns):
        raise NotUnderstood
    if given.has("L follow") or any(key.text != "path" for key in given.values("sort")):
        return _EVERYTHING
    filters_stdin = piped and not given.has("files f file")
    paths = _files(given.operands or (() if filters_stdin else _HERE))
    if not given.has("u unrestricted no-ignore"):
        # Also with --files, because the content of ignore files below decides what is listed.
        return Seen(read=patterns, filtered=paths)
    if given.has("files") and not given.has("max-filesize"):
        return Seen(listed=paths)
    return Seen(read=patterns, searched=paths)


def _git(words: Words) -> Seen:
    if not only_reads(words):
        raise NotUnderstood
    return _EVERYTHING


_head = partial(_reader, "qvc:n:" + _DIGITS, "bytes= lines= quiet verbose")

_PROGRAMS: dict[str, Callable[[Words], Seen]] = {
    "cat": partial(_reader, "AbeEnstTuv", "number number-nonblank show-all squeeze-blank"),
    "cut": partial(_reader, "sb:c:d:f:", "bytes= characters= delimiter= fields= complement"),
    "du": partial(_inspector, "abchkmsxd:", "max-depth= exclude= summarize human-readable"),
    "echo": _echo,
    "egrep": _grep,
    "false": _echo,
    "fgrep": _grep,
    "find": _find,
    "git": _git,
    "grep": _grep,
    "head": _head,
    "ls": _ls,
    "nl": partial(_reader, "b:i:n:s:v:w:", "body-numbering= number-width="),
    "printf": _printf,
    "pwd": partial(_reader, "LP", ""),
    "sed": _sed,
    "sort": partial(_reader, "bdfghnrsuVzk:t:", "key= numeric-sort reverse unique", harmless=False),
    "stat": partial(_inspector, "Lftc:", "format= printf="),
    "tac": partial(_reader, "", ""),
    "tail": _head,
    "tr": _tr,
    "true": _echo,
    "uniq": _uniq,
    "wc": partial(_reader, "clLmw", "bytes chars lines words max-line-length"),
}
