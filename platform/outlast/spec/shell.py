"""Just enough of the shell's grammar to tell one plain command from a line that needs a shell."""

import re
import shlex
from dataclasses import dataclass

_SINGLE_QUOTED = r"'[^']*+'"
_DOUBLE_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*+\))*+\)"
_TOKEN = re.compile(
    rf"""
    (?P<continuation>\\(?:\s|\Z))  # YAML folds a backslash and a line break into a backslash and a space.
    | (?P<space>[^\S\n]++)
    | (?P<comment>\#[^\n]*+)
    | (?P<operator>[|&;<>()\n])
    | (?P<word>(?:{_SUBSTITUTION}|[^\s'"\\|&;<>()]|\\.|{_SINGLE_QUOTED}|{_DOUBLE_QUOTED})++)
    | (?P<stray>.)
    """,
    re.VERBOSE | re.DOTALL,
)
_QUOTED = re.compile(rf"\\.|{_SINGLE_QUOTED}|{_DOUBLE_QUOTED}", re.DOTALL)
# Brackets after `=` are a list, as in Hydra's `dims=[1,2]`, and would match no file.
_UNQUOTED_EXPANSION = re.compile(r"[$`*?]|^~|^\w+=~|^[^=\[]+\[|\{[^{}]*?(?:,|\.\.)[^{}]*+\}")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.ASCII)


@dataclass(frozen=True)
class Word:
    typed: str
    value: str
    """With its quotes removed."""
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.typed)

    @property
    def is_assignment(self) -> bool:
        return bool(_ASSIGNMENT.match(self.typed))

    @property
    def expands(self) -> bool:
        """Whether a shell would replace some of it: a variable, a glob, `~` or braces."""
        in_double_quotes = "".join(part for part in _QUOTED.findall(self.typed) if part[0] == '"')
        return bool(
            _UNQUOTED_EXPANSION.search(_QUOTED.sub("_", self.typed))
            or re.search(r"[$`]", re.sub(r"\\.", "", in_double_quotes))
        )


@dataclass(frozen=True)
class ShellLine:
    text: str
    """As typed, with continuation lines joined. Each word's `start` is an index into it."""
    commands: list[list[Word]]
    has_operators: bool
    has_open_quote: bool


def split_line(typed: str) -> ShellLine:
    pieces: list[str] = []
    commands: list[list[Word]] = [[]]
    length, has_operators, has_open_quote = 0, False, False
    for token in _TOKEN.finditer(
        re.sub(r"[ \t]\\[ \t]*+\n[ \t]*+", " ", typed.replace("\r\n", "\n").strip())
    ):
        piece = token.group()
        match token.lastgroup:
            case "continuation":
                piece = ""
            case "space" if not piece.isascii():
                piece = " "  # A no-break space from a web page, which bash would take for a letter.
            case "operator":
                has_operators |= piece != "\n"
                commands.append([])
            case "stray":
                has_open_quote = True
            case "word":
                commands[-1].append(Word(piece, _unquote(piece), length))
        pieces.append(piece)
        length += len(piece)
    return ShellLine("".join(pieces), [words for words in commands if words], has_operators, has_open_quote)


def line_of_words(values: list[str]) -> ShellLine:
    """The line that a shell would split into exactly these words."""
    words, start = [], 0
    for value in values:
        name = assignment.group() if (assignment := _ASSIGNMENT.match(value)) else ""
        words.append(Word(name + shlex.quote(value.removeprefix(name)), value, start))
        start = words[-1].end + 1
    return ShellLine(" ".join(word.typed for word in words), [words] if words else [], False, False)


def _unquote(word: str) -> str:
    def content(quoted: re.Match[str]) -> str:
        text = quoted.group()
        if text[0] == '"':
            return re.sub(r'\\([$`"\\])|\\\n', r"\1", text[1:-1])
        return text[1:-1] if text[0] == "'" else text[1].strip("\n")

    return _QUOTED.sub(content, word)
