"""Runs text through the front end's cleaning, cutting and reading, with no model."""

from speechrt.text.cleaning.cleaner import TextCleaner
from speechrt.text.cleaning.lexicon import Lexicon, checked_entries
from speechrt.text.live import LiveText
from speechrt.text.marks import Notation
from speechrt.text.reader import TextReader


def cleaned(pieces, *lexicons, notation=None):
    """Returns the plain text of a string, or of a list of pieces, with single spaces."""
    cleaner = TextCleaner(notation or Notation(), [Lexicon(checked_entries(lexicon)) for lexicon in lexicons])
    pieces = [pieces] if isinstance(pieces, str) else pieces
    return " ".join(("".join(map(cleaner.feed, pieces)) + cleaner.feed("", is_last=True)).split())


def cuts(pieces, granularity, knows_language=False):
    cleaner, live = TextCleaner(Notation()), LiveText(granularity, knows_language)
    ready = [part for piece in pieces for part in live.feed(cleaner.feed(piece))]
    return ready + live.feed(cleaner.feed("", is_last=True), is_last=True)


def segments(text, language=None, live=None, transcript=None):
    """Returns the segments and pauses of a text. Live text comes a character at a time."""
    reader = TextReader(language, transcript)
    pieces = cuts(text if live else [text], live or "paragraph", bool(language))
    return [part for piece in pieces for part in reader.segments(piece, lambda segment: len(segment.split()))]


def spoken(text, language=None, transcript=None):
    """Returns a text as it is read, without the stop that the last segment may get."""
    reader = TextReader(language, transcript)
    return " ".join(filter(None, map(reader.read, cuts([text], "paragraph"))))


def table(rows):
    """Returns the pairs of a table whose rows are "written => spoken"."""
    return [tuple(cell.strip() for cell in row.split(" => ")) for row in rows.strip().splitlines() if row.strip()]
