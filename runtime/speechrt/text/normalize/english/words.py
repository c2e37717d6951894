"""The English words that say how a number or an abbreviation beside them is read."""

from __future__ import annotations

import re

from speechrt.text.normalize.spans import DASH, NUMBER, Match, one_of, text_after, text_before
from speechrt.text.normalize.symbols import CURRENCIES, UNITS

MONTHS = ["January", "February", "March", "April", "May", "June", "July", "August", "September", "October"]
MONTHS += ["November", "December"]
WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_MONTH_NAMES = [*MONTHS, "Sept", *(month[:3] for month in MONTHS)]
MONTH = rf"(?i:{one_of(_MONTH_NAMES)})\b"
WEEKDAY = one_of("Mon Tue Tues Wed Thu Thur Thurs Fri Sat Sun")
SCALES = {"k": "thousand", "m": "million", "mm": "million", "mn": "million", "b": "billion", "bn": "billion"}
SCALES |= {"t": "trillion", "tn": "trillion"} | {word: word for word in ["thousand", "million", "billion", "trillion"]}
DURATIONS = "second minute hour day night week month year"
PERIODS = {"d": "day", "ea": "item", "pp": "person"}
NAME = r"(?:[A-Z][a-z]+|\d{1,3}(?:st|nd|rd|th))"

#: These stand before a name.
TITLES = {"Mr": "Mister", "Mrs": "Missus", "Dr": "Doctor", "Prof": "Professor", "St": "Saint", "Mt": "Mount"}
TITLES |= {"Gen": "General", "Capt": "Captain", "Lt": "Lieutenant", "Sgt": "Sergeant", "Col": "Colonel"}
TITLES |= {"Rev": "Reverend", "Gov": "Governor", "Sen": "Senator", "Rep": "Representative", "Ft": "Fort"}
#: These stand after a name.
STREETS = {"St": "Street", "Dr": "Drive", "Ave": "Avenue", "Rd": "Road", "Blvd": "Boulevard", "Ln": "Lane"}
STREETS |= {"Ct": "Court", "Hwy": "Highway", "Pkwy": "Parkway", "Expy": "Expressway", "Sq": "Square", "Pl": "Place"}
DIRECTIONS = {"N": "North", "S": "South", "E": "East", "W": "West"}
_STATES = """
    AL Alabama AK Alaska AZ Arizona AR Arkansas CA California CO Colorado CT Connecticut DE Delaware FL Florida
    GA Georgia HI Hawaii ID Idaho IL Illinois IN Indiana IA Iowa KS Kansas KY Kentucky LA Louisiana ME Maine MD Maryland
    MA Massachusetts MI Michigan MN Minnesota MS Mississippi MO Missouri MT Montana NE Nebraska NV Nevada
    NH New Hampshire NJ New Jersey NM New Mexico NY New York NC North Carolina ND North Dakota OH Ohio OK Oklahoma
    OR Oregon PA Pennsylvania RI Rhode Island SC South Carolina SD South Dakota TN Tennessee TX Texas UT Utah VT Vermont
    VA Virginia WA Washington WV West Virginia WI Wisconsin WY Wyoming"""
#: These stand before a ZIP code.
STATES = dict(re.findall(r"([A-Z]{2}) ([A-Z][a-z]+(?: [A-Z][a-z]+)?)", _STATES))
#: These stand before a number.
LABELS = {"no": "number", "nos": "numbers", "fig": "figure", "vol": "volume", "ch": "chapter", "p": "page"}
LABELS |= {"pp": "pages", "ext": "extension", "apt": "apartment", "tel": "telephone", "ca": "circa", "eq": "equation"}
#: These lead into more words, so their dot is never a stop.
LINKS = {
    "e.g": "for example",
    "i.e": "that is",
    "vs": "versus",
    "approx": "approximately",
    "w/o": "without",
    "w/": "with",
}
#: These may end a sentence.
ABBREVIATIONS = {"etc": "et cetera", "Jr": "Junior", "Ltd": "Limited", "Dept": "Department", "dept": "department"}

#: A Roman numeral after one of these is a cardinal, and after one of the names an ordinal.
NUMBERED = one_of("""
    Act Appendix Article Book Bowl Canto Chapter Class Episode Grade Level Mark Part Phase Psalm Scene Schedule
    Season Section Stage Table Tier Title Type Vol. Volume War""")
REGNAL_NAMES = one_of("""
    Albert Alexander Alfonso Benedict Boniface Carlos Catherine Charles Christian Clement Constantine David Edward
    Elizabeth Felipe Ferdinand Francis Frederick George Gregory Gustav Harald Henry Innocent Isabella Ivan James
    John Joseph Leo Leopold Louis Ludwig Mary Mehmed Napoleon Nicholas Otto Paul Peter Philip Pius Ptolemy Rama
    Ramesses Ramses Richard Robert Thutmose Urban Victor Wilhelm William""")
RULER = one_of("Czar Emperor Empress Kaiser King Pharaoh Pope Prince Queen Tsar")

_CODE_WORDS = one_of("""
    account acct barcode booking call card case claim code confirmation cvc cvv dial digit ending ends ext extension
    fax flight id imei invoice isbn member mobile no number order otp passcode passport password phone pin plate
    policy port postcode press ref reference reservation ring routing serial sku ssn tel telephone text ticket token
    tracking verification zip""")
#: These may stand between such a word and its number.
_CODE_FILLERS = (
    r"(?:is|are|was|be|will|has|been|in|with|at|on|us|me|as|reads|now|[#.:]|(?:changed|set|reset) to"
    r"|of your \w+|for (?:\w+ ){0,2}\w+|, [a-z ]{1,20},(?= is)|(?-i:[A-Z]{2,8})(?: to)?)"
)
_AFTER_CODE_WORD = re.compile(rf"(?i)\b{_CODE_WORDS}s?\b(?: ?{_CODE_FILLERS}){{0,4}} ?\Z")
_BEFORE_CODE_WORD = re.compile(r"(?i) (?:is|as) (?:your|the) (?:[\w-]+ ){0,3}(?:code|pin|otp|passcode|password)\b")
_AFTER_YEAR_WORD = re.compile(r"(?i)\b(?:in|since|during|until|circa|year|early|late|mid|before|after)[ -]\Z")
_AFTER_DETERMINER = re.compile(r"(?i)(?:\b(?:the|our|your|their|its|his|her|my)|'s) \Z")
_AFTER_COUNT_WORD = re.compile(
    r"(?i)(?:\b(?:almost|approximately|at least|at most|costs?|exactly|just|minus|nearly|only|over|plus|roughly|scored"
    r"|than|times|under"
    r"|(?:answer|balance|count|number|population|price|result|score|sum|total)(?: is| was| of|:))|[=+×<>]) \Z"
)
_ADJECTIVES = "active additional extra fewer free more new nautical other paying small square unique young"
_NOT_PLURAL = one_of("""
    across afterwards always as besides brings comes does ends gives has his is its looks makes marks means perhaps
    plus remains says seems shows sometimes starts thus towards was yes""")
_PLURAL = one_of("children dozen feet fish men people percent personnel police sheep staff women yen yuan")
_COUNTED = re.compile(
    rf"(?:(?: ?{DASH} ?| to | or | and ){NUMBER})?\+?[ -](?:{one_of(_ADJECTIVES)} )?"
    rf"(?:(?!{_NOT_PLURAL}\b)[a-z]+[a-rtv-z]s|{_PLURAL}|{one_of(set(UNITS) - {'s'})}|{one_of(SCALES.values())})"
    r"(?![\w'])"
)
_PLAIN_WORD = re.compile(r"[^\W\d]+(?:['’-][^\W\d]+)*|(?:\[\w+\])+")
_LOOKS_AHEAD = re.compile(
    rf"{MONTH}|{WEEKDAY}\b.*|[IVXLC]{{2,}}|[IVXNSEW]|{one_of([*TITLES, *STREETS, *STATES, *CURRENCIES])}"
)
_LOOKED_PAST = {"to", "and", "or", "of", "is", "as", "your", "the", "am", "pm", "sq", "fl", "x", *_ADJECTIVES.split()}


def is_counted(match: Match) -> bool:
    """Returns whether a plural or a unit follows a number, or the range that the number begins."""
    return _COUNTED.match(text_after(match)) is not None


def is_code(match: Match) -> bool:
    """Returns whether the words around a number call it a code or a telephone number."""
    if _BEFORE_CODE_WORD.match(text_after(match)):
        return True
    return _AFTER_CODE_WORD.search(text_before(match)) is not None and not is_counted(match)


def is_amount(match: Match) -> bool:
    return is_counted(match) or _AFTER_COUNT_WORD.search(text_before(match)) is not None


def is_year(match: Match) -> bool:
    """Returns whether four digits are a year. "In 1990 sales fell" has one, and "we shipped 1990 boxes" has none."""
    number, before = int(match[0]), text_before(match)
    if not 1000 < number < 2200:
        return False
    if 1900 < number < 2100 and (_AFTER_YEAR_WORD.search(before) or _AFTER_DETERMINER.search(before)):
        return True
    if (number % 100 or number == 2000) and re.search(r"\b(?:In|By|Since|Until) \Z", before):
        return True
    return not is_amount(match)


def opens_span(word: str) -> bool:
    """Returns whether the words that follow this one may change how it is read, or be read together with it."""
    core = word.strip("\"'“”‘’()[],;")
    return not _PLAIN_WORD.fullmatch(core) or _LOOKS_AHEAD.fullmatch(core) is not None


def continues_span(word: str) -> bool:
    """Returns whether, after a number or an abbreviation, the rules may look past this word."""
    return word[-1].isalnum() and (word in _LOOKED_PAST or word in UNITS or word in SCALES or word[0].isupper())
