"""Reads YAML into plain values that are exactly what was typed, and remembers each key's line.

YAML's own types would turn `007` into 7, `no` into false and `1.10` into 1.1, so every scalar stays text and
the models convert it. No message here quotes the file, since the line may hold a secret.
"""

import re
from dataclasses import dataclass, field

import yaml

from outlast.spec.errors import Problem, SpecError

MAX_DEPTH = 20
MAX_VALUES = 20_000
"""Counted with aliases expanded."""

_LOADER = yaml.CSafeLoader  # Unlike the pure-Python one, it allows a tab after a key or at the end of a line.
_STANDARD_TAG = "tag:yaml.org,2002:"
_QUOTE_IT = "If this is part of a value, put the value in quotes."
# Text copied from a web page has no-break spaces, which YAML would take for part of a key.
_LAYOUT = re.compile(r"^[ \xa0]*+(?:[\w.-]++:[ \xa0]++)?", re.MULTILINE)

KeyPath = tuple[str, ...]


@dataclass
class Document:
    content: object = None
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def line_of(self, path: KeyPath) -> int | None:
        """The line of a key, or of the nearest key around it."""
        return next((self.lines[path[:n]] for n in range(len(path), 0, -1) if path[:n] in self.lines), None)


def read_document(text: str) -> Document:
    text = _LAYOUT.sub(lambda layout: layout[0].replace("\xa0", " "), text)
    try:
        _check_nesting(text)
        roots = [root for root in yaml.compose_all(text, _LOADER) if root.value != ""]
    except yaml.MarkedYAMLError as error:
        raise SpecError([_syntax_problem(error, text)]) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise SpecError(
            [Problem("", "holds a control character. Remove it, and save as UTF-8.", line)]
        ) from None
    if len(roots) > 1:
        raise _refusal((), roots[1], "a second document starts here. Keep one job in each file.")
    reader = _Reader()
    return Document(reader.read(roots[0], ()) if roots else None, reader.lines)


def _check_nesting(text: str) -> None:
    depth = 0
    for count, event in enumerate(yaml.parse(text, _LOADER)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or count > 2 * MAX_VALUES:
            raise _too_complex(event.start_mark.line + 1 if event.start_mark else None)


class _Reader:
    def __init__(self) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._values = 0

    def read(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> object:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise _too_complex(node.start_mark.line + 1)
        if not node.tag.startswith(_STANDARD_TAG) or "python/" in node.tag:
            raise _refusal(
                path, node, f"YAML reads a leading `!` as a tag, which a spec cannot use. {_QUOTE_IT}"
            )
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*path, str(at)), depth + 1) for at, item in enumerate(node.value)]
        if not getattr(node, "style", None) and re.fullmatch("[\u2018\u201c].*[\u2019\u201d]", node.value):
            raise _refusal(path, node, 'is in typographic quotes, which would stay in it. Retype them as ".')
        keeps_text = len(path) > 1 and path[0] in ("env", "run") and node.value != ""
        return None if node.tag == _STANDARD_TAG + "null" and not keeps_text else node.value

    def _read_mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, object]:
        inherited: dict[str, object] = {}
        own: dict[str, object] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise _refusal(
                    path, key_node, f"a key must be a plain name, not a list or a mapping. {_QUOTE_IT}"
                )
            key = key_node.value
            if key == "<<":
                merged = self.read(value_node, path, depth + 1)
                for source in merged if isinstance(merged, list) else [merged]:
                    if not isinstance(source, dict):
                        raise _refusal(path, key_node, "`<<` takes a mapping, as in `<<: *defaults`.")
                    inherited = source | inherited
            elif key in own:
                first = self.lines[(*path, key)]
                raise _refusal((*path, key), key_node, f"is repeated; it is also on line {first}. Keep one.")
            else:
                self.lines[(*path, key)] = key_node.start_mark.line + 1
                own[key] = self.read(value_node, (*path, key), depth + 1)
        return inherited | own


def _syntax_problem(error: yaml.MarkedYAMLError, text: str) -> Problem:
    said = f"{error.context} {error.problem}"
    is_unclosed = "quoted scalar" in said or "flow" in said
    mark = error.context_mark if is_unclosed or "simple key" in said else error.problem_mark
    lines = text.split("\n")
    number = min(mark.line if mark else 0, len(lines) - 1)
    if re.match(r" *[^\S ]", lines[number]):
        message = "is indented with a tab or an unusual space, which YAML does not allow. Use plain spaces."
    elif lines[number].startswith("```"):
        message = "is a Markdown fence, not YAML. Remove it and the one that closes it."
    elif "escape" in said or "hexdecimal" in said:
        message = "has a backslash inside double quotes. Use single quotes."
    elif is_unclosed:
        message = f"has a quote or a bracket that is not closed, or a missing comma. {_QUOTE_IT}"
    elif "mapping values" in said:
        message = f"has a stray `: `. Check its indentation, and the colon on the line above. {_QUOTE_IT}"
    elif "simple key" in said:
        message = "is not `key: value`. Put a colon and a space after the key, or indent a continued line."
    elif re.search("alias|anchor|tag|cannot start any token", said):
        message = f"has a value that starts with one of YAML's special characters (* & ! % @ `). {_QUOTE_IT}"
    else:
        message = (
            "is not valid YAML. Line the keys of a section up, and put quotes around a whole value or none."
        )
    key = re.match(r"\s*([\w.-]+):\s", lines[number])
    return Problem(key[1] if key else "", message, number + 1)


def _too_complex(line: int | None) -> SpecError:
    limits = f"{MAX_DEPTH} levels and {MAX_VALUES:,} values"
    return SpecError([Problem("", f"is past a spec's limits of {limits}. Move data into the workdir.", line)])


def _refusal(path: KeyPath, node: yaml.Node, message: str) -> SpecError:
    return SpecError([Problem(".".join(path), message, node.start_mark.line + 1)])
