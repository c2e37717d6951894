import random

import pytest

from speechrt.text.live import LiveText
from tests.helpers.text import cleaned, cuts

CHAT = """# Your *trip* ✈️

1. Take the **9:15** from St. Pancras (see [the map](https://x.org/a_(b).html)).
- Costs $3.50, or 1,000 points

```python
print("not this. Or this.")
```
> Dr. No agrees! 号码是13800138000对吗？这是**重点**，请看[链接](http://a.cn)。
"""


def stripped(pieces):
    return [piece.strip() for piece in pieces if piece.strip()]


@pytest.mark.parametrize(
    ("granularity", "expected"),
    [
        ("sentence", ["It costs $3.50.", "Dr. No agrees, on March 5, 2020 at 10 km."]),
        ("clause", ["It costs $3.50.", "Dr. No agrees,", "on March 5, 2020 at 10 km."]),
        ("token", ["It", "costs", "$3.50.", "Dr. No agrees,", "on", "March 5, 2020 at", "10 km."]),
    ],
)
def test_no_cut_falls_in_a_number_or_after_an_abbreviation(granularity, expected):
    pieces = ["It costs $3", ".", "50. Dr", ". No agrees, on March 5", ", 2020 at 1", "0 km."]
    assert stripped(cuts(pieces, granularity)) == expected


@pytest.mark.parametrize(
    "sentences",
    [
        "Wir feiern den 100. Geburtstag bzw. das Fest, z. B. am 1.3. in Bonn. | Gut.",
        "M. Roux et Mme. Petit arrivent. | Il Sig. Neri e il dott. Bo. | Ud. vive en la Avda. Sol.",
        "Он жил на ул. Мира в г. Омске. | Да.",
        "See Vol. 2 of it. | No. | I have 2. | Take fig. 3 away. | Eat a fig. | Now.",
        '"Stop!" he said. | "Why?" | Nobody knew... but me.',
        "„Bist du es?“ fragte sie. | « Oui ? » dit-il. | Bon.",
        "她说：“好。 | 我来！” | 就走了。",
        "「行こう。」と言った。 | はい。",
        "Vive en EE. UU. desde ayer. | L'Avv. Bo zahlt MwSt. und Porto.",
        "—¿Vienes? —preguntó ella. | Él calló.",
        "Wait [pause:1s] | and go.",
    ],
)
def test_sentences_are_cut_only_where_they_end(sentences):
    text = sentences.replace(" | ", " " if " " in sentences.replace(" | ", "") else "")
    assert [" ".join(piece.split()) for piece in stripped(cuts(text, "sentence"))] == sentences.split(" | ")


@pytest.mark.parametrize("text", ["It is 5. ", "Yes! ", "好。"])
def test_a_plain_end_does_not_wait_for_more_text(text):
    assert stripped(LiveText("sentence").feed(text)) == [text.strip()]


@pytest.mark.parametrize("granularity", ["sentence", "clause", "token"])
def test_the_cuts_do_not_depend_on_the_pieces_and_lose_nothing(granularity):
    whole, draw = cuts([CHAT], granularity), random.Random(0)
    assert "".join(whole).split() == cleaned(CHAT).split() and any("13800138000对吗" in part for part in whole)
    for _ in range(30):
        places = sorted(draw.sample(range(len(CHAT)), draw.choice((3, 40, len(CHAT)))))
        assert cuts([CHAT[a:b] for a, b in zip([0, *places], [*places, None], strict=True)], granularity) == whole


@pytest.mark.parametrize("unit", ["word ", "字", "x", "1 "])
def test_text_that_never_ends_a_sentence_is_still_spoken(unit):
    live = LiveText("sentence")
    assert len("".join(live.feed(unit * 3000))) > len(unit) * 3000 - 1000
