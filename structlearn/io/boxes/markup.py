"""Parses XML from strangers: no entities, bounded nesting, and line numbers for messages."""

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat

from structlearn.io.boxes.records import MAX_ANNOTATION_LENGTH, Place, keyword
from structlearn.io.text import read_text

MAX_XML_DEPTH = 64
MAX_XML_ELEMENTS = 5_000_000

_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
_DECLARATION = re.compile(r"\A\s*<\?xml[^>]*>")


@dataclass(slots=True)
class Element:
    """An element. Tags and the names of attributes are `keyword`s, without any namespace."""

    tag: str
    attributes: dict[str, str]
    place: Place
    children: list["Element"] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)

    def all(self, tag: str) -> list["Element"]:
        """The children with this tag."""
        return [child for child in self.children if child.tag == tag]

    def get(self, name: str) -> str | None:
        """The text of the child, or else of the attribute, of this name."""
        texts = {"".join(child.pieces).strip() for child in self.all(name)}
        if len(texts) > 1:
            raise self.place.error(f"<{self.tag}> has more than one <{name}>")
        return texts.pop() if texts else self.attributes.get(name)

    def require(self, name: str) -> str:
        """As `get`, for what must be there."""
        if not (text := self.get(name)):
            raise self.place.error(f"<{self.tag}> has no {name}")
        return text


def parse_xml(path: Path, encoding: str | None) -> Element:
    """The root element of a file."""
    text = read_text(path, encoding or _declared_encoding(path), max_length=MAX_ANNOTATION_LENGTH)
    parser, count = expat.ParserCreate(), 0
    stack = [Element("", {}, Place(path))]

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal count
        place = Place(path, parser.CurrentLineNumber)
        if len(stack) > MAX_XML_DEPTH:
            raise place.error(f"elements are nested deeper than the limit of {MAX_XML_DEPTH}")
        if (count := count + 1) > MAX_XML_ELEMENTS:
            raise place.error(f"there are more elements than the limit of {MAX_XML_ELEMENTS:,}")
        element = Element(_local(tag), {_local(k): v for k, v in attributes.items()}, place)
        stack[-1].children.append(element)
        stack.append(element)

    def refuse_entity(*_: object) -> None:
        problem = "the file declares or uses an XML entity of its own, which is not allowed"
        raise Place(path, parser.CurrentLineNumber).error(problem)

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: stack.pop()
    parser.CharacterDataHandler = lambda piece: stack[-1].pieces.append(piece)
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    parser.buffer_text, parser.specified_attributes = True, True
    try:
        # The declaration has done its work, and expat would refuse blank lines above it.
        text = _DECLARATION.sub(lambda match: "\n" * match[0].count("\n"), text)
        parser.Parse(text.encode(errors="replace"), True)
    except expat.ExpatError as error:
        problem = f"this is not valid XML: {expat.ErrorString(error.code)}"
        raise Place(path, error.lineno).error(problem) from None
    return stack[0].children[0]


def _local(name: str) -> str:
    return keyword(name.rpartition(":")[2])


def _declared_encoding(path: Path) -> str | None:
    """The declared encoding, unless the declaration's own bytes contradict it."""
    with open(path, "rb") as file:
        declared = _DECLARED.match(file.read(200))
    try:
        name = codecs.lookup(declared[1].decode()).name if declared else "utf-8"
        return name if name != "utf-8" and "<?xml".encode(name) == b"<?xml" else None
    except (LookupError, UnicodeError):
        return None
