import random

import pytest

from speechrt.text.live import LiveText
from speechrt.text.markdown import plain_text

CHAT = """# Your *trip* ✈️

1. Take the **9:15** from St. Pancras (see [the map](https://x.org/a_(b).html)).
- Costs $3.50, or 1,000 points

```python
print("not this. Or this.")
```
> Dr. No agrees! 号码是13800138000对吗？这是**重点**，请看[链接](http://a.cn)。
"""


def cut(pieces, granularity):
    live = LiveText(granularity)
    return [part for piece in pieces for part in live.feed(piece)] + live.finish()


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
    assert " ".join(plain_text(written).split()) == read


@pytest.mark.parametrize(
    ("granularity", "expected"),
    [
        ("sentence", ["It costs $3.50.", "Dr. No agrees, on March 5, 2020 at 10 km."]),
        ("clause", ["It costs $3.50.", "Dr. No agrees,", "on March 5, 2020 at 10 km."]),
        ("token", ["It", "costs", "$3.50.", "Dr. No", "agrees,", "on", "March 5, 2020 at", "10 km."]),
    ],
)
def test_no_cut_falls_in_a_number_or_after_an_abbreviation(granularity, expected):
    pieces = ["It costs $3", ".", "50. Dr", ". No agrees, on March 5", ", 2020 at 1", "0 km."]
    assert [part.strip() for part in cut(pieces, granularity)] == expected


@pytest.mark.parametrize("granularity", ["sentence", "clause", "token"])
def test_the_cuts_do_not_depend_on_the_pieces_and_lose_nothing(granularity):
    whole, draw = cut([CHAT], granularity), random.Random(0)
    assert "".join(whole).split() == plain_text(CHAT).split() and any("13800138000对吗" in part for part in whole)
    for _ in range(30):
        places = sorted(draw.sample(range(len(CHAT)), draw.choice((3, 40, len(CHAT)))))
        assert cut([CHAT[a:b] for a, b in zip([0, *places], [*places, None], strict=True)], granularity) == whole


@pytest.mark.parametrize("unit", ["word ", "字", "x", "1 "])
def test_text_that_never_ends_a_sentence_is_still_spoken(unit):
    live = LiveText("sentence")
    assert len("".join(live.feed(unit * 3000))) > len(unit) * 3000 - 1000
