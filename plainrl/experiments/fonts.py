"""Select installed fonts for text that matplotlib's default font cannot draw."""

from contextlib import suppress

import matplotlib
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

PLACEHOLDER_FAMILY = "Last Resort"  # it maps every character to a box


def remove_supported_characters(characters: str, family: str) -> str:
    font = get_font(findfont(FontProperties(family=[family])))
    return "".join(character for character in characters if not font.get_char_index(ord(character)))


def select_font_families(text: str) -> tuple[list[str], str]:
    """The default families followed by the fallbacks that `text` needs, and the characters that no font has."""
    families = list(matplotlib.rcParams["font.family"])
    missing = remove_supported_characters("".join(dict.fromkeys(text)), families[0])
    # matplotlib warns about a family that has no font of normal weight.
    installed = {font.name for font in fontManager.ttflist if font.weight == 400 and font.style == "normal"}
    for family in sorted(installed):
        if missing and not family.startswith(PLACEHOLDER_FAMILY):
            with suppress(OSError, RuntimeError):  # the font file is unreadable
                if (remaining := remove_supported_characters(missing, family)) != missing:
                    families.append(family)
                    missing = remaining
    return families, missing
