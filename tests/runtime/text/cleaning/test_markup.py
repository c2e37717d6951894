import re

import pytest

from speechrt.text.marks import Notation
from tests.helpers.text import cleaned, segments, spoken

MARKUP = [
    ("<p>A <B>big</B> <a href='x?a>b' hidden>day</a></p><ul><li>one</li></ul>", "A big day one"),
    ("<tr><td>a</td><td>b</td></tr>line<br>break", "a, b, line break"),
    ("a <!-- <b> -- x --> b <script>if (a<b) x()</script> c", "a b c"),
    ("&lt;b&gt; it&#39;s&nbsp;&#x41; &amp;amp; &bogus; AT&T", "<b> it's A &amp; &bogus; AT&T"),
    ("<think>One.\n\nTwo.</think>Hi. <THINKING>x</THINKING> Bye.", "Hi. Bye."),
    ("Hi. <think>Cut off in mid", "Hi."),
    ("Use the <think> tag, or `<div>`.", "Use the <think> tag, or <div>."),
    ("Press <Enter> if a<b and c>d, or x < 3.", "Press <Enter> if a<b and c>d, or x < 3."),
    ("\ufeff---\r\ntitle: Hi\r\n---\r\nText", "Text"),
    ("---\nNo front matter\n---\nText", "No front matter Text"),
    ("So[^1] it is.[2][3] See a[1].\n\n[^1]: Note.", "So it is. See a[1]. Note."),
    ("It is so [1][2]. Take [3] now", "It is so . Take [3] now"),
    ("Fact<sup>[4]</sup> in m<sup>2</sup>", "Fact in m²"),
    ("- [x] Done\n1. [ ] Open\nSay [x][iǎo]", "Done. 1. Open. Say [x][iǎo]"),
    ("\x1b[1;32mGreen\x1b[0m", "Green"),
    ('See [it](a.md "A title") now', "See it now"),
    ("of\u00adﬁce １２ cafe\u0301", "office 12 café"),
    ('<?xml version="1.0"?><speak xml:lang="en"><amazon:effect name="x">Hi</amazon:effect></speak>', "Hi"),
    ('<sub alias="a &amp; b">AB</sub> H<sub>2</sub>O', "a & b H2O"),
    ('<speak>Not <sub alias="x">closed</speak> and <break time="2s" open', 'Not closed and <break time="2s" open'),
    ('<!DOCTYPE speak [<!ENTITY x SYSTEM "notes.txt"> <!ENTITY y "boom">]><speak>&x; &y;</speak>', "&x; &y;"),
]


@pytest.mark.parametrize(("written", "read"), MARKUP)
def test_markup_is_not_read_whole_or_a_character_at_a_time(written, read):
    assert cleaned(written) == cleaned(list(written)) == read


def test_a_long_think_block_is_dropped():
    assert cleaned(["Yes.<think>", *["word " * 300] * 40, "</thi", "nk>No."]) == "Yes. No."


def test_strong_is_kept_only_for_a_model_that_has_the_tag():
    assert cleaned("<strong>Hi</strong>", notation=Notation(re.compile("(?!)"))) == "Hi"


@pytest.mark.parametrize(
    ("mark", "seconds"),
    [
        *[('<break time="2s"/>', 2), ("<break time='250ms' ></break>", 0.25), ("<break time=“1.5s”/>", 1.5)],
        *[('<break strength="strong"/>', 0.75), ("[pause:2s]", 2), ("[Pause: 300 ms]", 0.3), ("[pause:99s]", 10)],
    ],
)
def test_a_pause_ends_a_segment(mark, seconds):
    assert segments(f"One.{mark}Two.") == segments(f"One.{mark}Two.", live="sentence") == ["One.", seconds, "Two."]


@pytest.mark.parametrize(
    ("attributes", "content", "english", "chinese"),
    [
        ('"characters"', "ab1", "A B one", "A B一"),
        ('"digits"', "1984", "one nine eight four", "一九八四"),
        ('"cardinal"', "1984", "one thousand nine hundred and eighty four", "一千九百八十四"),
        ('"ordinal"', "2", "second", "第二"),
        ('"date" format="dmy"', "05/03/26", "March fifth twenty twenty six", "二零二六年三月五日"),
        ('"date" format="yyyymmdd"', "20261105", "November fifth twenty twenty six", "二零二六年十一月五日"),
        ('"date" format="dm"', "5.11", "November fifth", "十一月五日"),
        ('"date" format="my"', "11/2005", "November two thousand five", "二零零五年十一月"),
        ('"telephone"', "55-02", "five five, zero two", "五五,零二"),
        ('"unheard-of"', "12", "twelve", "十二"),
    ],
)
def test_say_as(attributes, content, english, chinese):
    text = f"<say-as interpret-as={attributes}>{content}</say-as>"
    assert (spoken(text, "en"), spoken(text, "zh")) == (english, chinese)
    assert spoken(text, "de").isascii()


@pytest.mark.parametrize(
    ("attributes", "tags", "hints"),
    [
        ('alphabet="ipa" ph="təˈmeɪ.toʊ"', "[T][AH0][M][EY1][T][OW0]", "{T AH0 M EY1 T OW0}"),
        ('alphabet="cmu-arpabet" ph="r eh1 d"', "[R][EH1][D]", "{R EH1 D}"),
        ('alphabet="x-amazon-pinyin" ph="hang2 liu4 an1"', "[h][áng][l][iù][ān]", "{hang2}{liu4}{an1}"),
        ('alphabet="ipa" ph="ʁyː"', "word", "word"),
    ],
)
def test_a_phoneme_takes_the_models_notation_if_it_has_one(attributes, tags, hints):
    text, no_tags = f"<phoneme {attributes}>word</phoneme>", re.compile("(?!)")
    notations = Notation(), Notation(no_tags, has_brace_hints=True), Notation(no_tags)
    assert [cleaned(text, notation=notation) for notation in notations] == [tags, hints, "word"]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("**Bold**, _slanted_, `code`, ~~gone~~ and ***all***", "Bold, slanted, code, gone and all"),
        ("## Title\r\nText", "Title. Text"),
        ("- one\n* two!\n1. three", "one. two! 1. three."),
        ("See [the docs](https://a.b/c_d) and ![a cat](cat.png).", "See the docs and a cat."),
        ("| a | b |\n|---|:---:|\n| 1 | 2 |", "a, b. 1, 2."),
        ("Before\n\n---\n\n```sh\nrm x\n```\nafter", "Before after"),
        ("One.\n\n~~~\n\nTwo.\n\n* * *\n\nThree.", "One. Two. Three."),
        ("-" * 60 + "x", "-" * 60 + "x"),
        ("Hi👋🏽there 👨‍👩‍👧 🇩🇪 1️⃣", "Hi there 1"),
        ("这是**重点**。", "这是重点。"),
        ("2 * 3 and 2*3, snake_case, C# and -5 > -7", "2 * 3 and 2*3, snake_case, C# and -5 > -7"),
        ("[breath] [h][ào] <strong>now</strong>", "[breath] [h][ào] <strong>now</strong>"),
        ("    An indented paragraph.\n1986. A year.", "An indented paragraph. 1986. A year."),
        ("می‌خواهم क्‍ष", "می‌خواهم क्‍ष"),
    ],
)
def test_markdown_and_emoji_are_not_read(written, read):
    assert cleaned(written) == read
