"""What all the SVG drawings share. Anything that is not already `Markup` stays text."""

import math
from collections.abc import Iterable
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

CHARACTER = 0.58  # of the font's size: the mean width of a letter, with room for a wide font

Content = str | Iterable["Content"]


def printable(text: str) -> str:
    """XML cannot hold a control character, and a terminal would obey it."""
    return "".join(c if c.isprintable() or c == "\n" else "\ufffd" for c in text)


def tag(name: str, kind: str, /, *content: Content, **attributes: str | float) -> Markup:
    """An element whose class is `kind`."""
    pairs = ({"class": kind} if kind else {}) | attributes
    listed = "".join(f' {key.replace("_", "-")}="{_value(value)}"' for key, value in pairs.items())
    inner = _joined(content)
    return Markup(f"<{name}{listed}>{inner}</{name}>" if inner else f"<{name}{listed}/>")


def text(kind: str, x: float, y: float, *content: Content) -> Markup:
    return tag("text", kind, *content, x=x, y=y)


def box(kind: str, x: float, y: float, width: float, height: float, radius: float = 0) -> Markup:
    rounded = {"rx": radius} if radius else {}
    return tag("rect", kind, x=x, y=y, width=width, height=height, **rounded)


def path(kind: str, *steps: str | float) -> Markup:
    return tag("path", kind, d=" ".join(map(_number_or_text, steps)))


def arrowhead(x: float, y: float, dx: int, dy: int, size: float = 4.5) -> Markup:
    """An arrowhead with its tip at (x, y), pointing along one of the axes."""
    x0, y0, half = x - size * dx, y - size * dy, 0.55 * size
    corners = (x0 + half * dy, y0 + half * dx, "L", x0 - half * dy, y0 - half * dx)
    return path("head", "M", x, y, "L", *corners, "Z")


def details(lines: Iterable[str]) -> Markup:
    """A tooltip for the parent element."""
    said = "\n".join(lines)
    return tag("title", "", said) if said else Markup()


def picture(
    label: str, width: float, height: float, parts: Iterable[Markup], alone: bool
) -> Markup:
    """An `svg` element. If it stands `alone`, outside the page, it includes its style sheet."""
    style = [tag("style", "", template("picture.css")), box("paper", 0, 0, width, height, 8)]
    return tag(
        "svg",
        "picture",
        (("\n", part) for part in [*(style if alone else ()), *parts, ""]),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width:.0f} {height:.0f}",
        width=round(width),
        height=round(height),
        role="img",
        aria_label=label,
    )


def ticks(top: float, most: int) -> list[float]:
    """Round numbers from zero to the first that is at least `top`, in at most that many steps."""
    unit = 10.0 ** math.floor(math.log10(top / most))
    step = next(unit * times for times in (1, 2, 5, 10, 20) if unit * times * most >= top)
    return [step * number for number in range(math.ceil(top / step) + 1)]


def template(name: str, /, **values: object) -> Markup:
    return Markup(_templates().get_template(f"{name}.jinja").render(values))


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: _joined(value) if isinstance(value, str) else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["prose"] = _prose
    return environment


def _prose(sentence: str) -> Markup:
    """Marks up the backquoted parts of a message as code."""
    parts = enumerate(sentence.split("`"))
    return _joined(tag("code", "", part) if place % 2 and part else part for place, part in parts)


def _joined(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return escape(printable(content))
    return Markup().join(map(_joined, content))


def _value(value: str | float) -> Markup:
    return _joined(_number_or_text(value))


def _number_or_text(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:z.1f}".removesuffix(".0")
