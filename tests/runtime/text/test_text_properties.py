"""Properties of the text front end that hold for any prose, and for any way of cutting it into pieces."""

from hypothesis import given
from hypothesis import strategies as st

from speechrt.text.reader import TextReader
from tests.helpers.properties import cut
from tests.helpers.text import cleaned, cuts, spoken

# Many of these words are also months, days, units, titles, labels or numerals.
TRAPS = """
    no No may May march March mar sat sun wed am pm in ha min sec mo oz fig ext gen rev col sen dept mix did civil
    I a A the it's won real Henry King Chapter part code call order Street o'clock well-known point"""
PROSE = st.lists(
    st.tuples(
        st.sampled_from(TRAPS.split()) | st.text("abcdefghijklmnopqrstuvwxyzéï", min_size=5, max_size=8),
        st.sampled_from([" ", " ", " ", ", ", ". ", "? ", "; ", '," ', " — ", " ("]),
    ),
    max_size=20,
).map(lambda words: "".join(word + gap for word, gap in words))


@given(PROSE, st.sampled_from(["en", "de", None]))
def test_prose_comes_out_word_for_word(text, language):
    for numeral_or_abbreviation in ("Henry I", "Chapter I", "dept", "approx"):
        text = text.replace(numeral_or_abbreviation, "thing")
    assert spoken(text, language).split() == text.split()


FRAGMENTS = [
    *["<p>", "</p>", "<b", ">", " a='x'", "<!--", "-->", "<think>", "</think>", "</thi", "&amp;", "&", "lt;", "`", "<"],
    *["---\n", "a: b\n", "[^1]", ":", "[2]", ".", "- ", "[x]", " ", "\n", "[", "](", ")", "<sup>", "</sup>", "2", "a"],
    *['<sub alias="y">', "</sub>", "<!DOCTYPE x [", "]>", "e", "\u0301", "\ufeff", "[pause", ":1s]", "<break/>"],
    *["[HH AH0", " L]", "New", " York", "{a1}", "好", "１", "，", "２３４", "．"],
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), st.data())
def test_cleaning_does_not_depend_on_the_pieces(text, data):
    lexicon = {"new york": "NY", "a": "ay", "&": "n"}
    assert cleaned(cut(text, data), lexicon) == cleaned(list(text), lexicon) == cleaned(text, lexicon)


SENTENCES = [
    *["In 1990, we sold 1500 new cars.", "Your code is: 482913.", "Dr. Ames lives at 1428 Elm St. near us."],
    *["We open on Jan. 5 at 9 a.m. sharp.", "Go to No. 7, then pay $2 million.", "Henry VIII ran 5 - 10 km."],
    *['"Is it 3?" she asked.', "Call +1 202 555 0143 now.", "Am 3. Mai, um 5 Uhr.", "Add 2 1/2 cups, e.g. rice."],
    *["时间是10：30，验证码：583920。", "这是2027-2028学年的第2课。", "予算は3〜5万円です。", "Noch 5 Minuten."],
]


@given(st.lists(st.sampled_from(SENTENCES), min_size=1, max_size=3), st.sampled_from(["sentence", "clause", "token"]))
def test_live_text_reads_the_same_as_the_whole(sentences, granularity):
    text, reader = " ".join(sentences), TextReader(None)
    live = "".join(map(reader.read, cuts(text, granularity)))
    assert "".join(live.split()) == "".join(spoken(text).split())
