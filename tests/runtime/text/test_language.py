import pytest

from speechrt.text.language import OTHER, detect, language_code
from tests.helpers.text import segments, spoken


@pytest.mark.parametrize(
    "text",
    [
        *["Die Fläche misst 10 m².", "Ich habe 3,50 Euro", "Nur 3 Tage", "Das Meeting ist um 5", "Tengo 25 años"],
        *["Quedan 2.", "Ancora 10 minuti", "I 3 ladri", "Page 5", "У меня 2 кота", "3월 5일에 만나요"],
        "Ich habe The Lord of the Rings 3 Mal gelesen",
        "Saya punya 3 meeting hari ini",
    ],
)
def test_digits_stay_digits_unless_the_text_is_plainly_english(text):
    assert spoken(text) == text


@pytest.mark.parametrize(
    ("text", "language"),
    [
        *[("Gate 7", "en"), ("Take 2 tablets daily", "en"), ("Total: $5", "en"), ("April 5", "en"), ("12 kg", "en")],
        *[
            ("The café in Zürich is at 7", "en"),
            ("We ate 寿司 for 2 days", "en"),
            ("She said “你好” 2 times", "en"),
        ],
        *[
            ("请打开 Visual Studio Code 2 次", "zh"),
            ("他说“I have a dream”有3次。", "zh"),
            ("我买了3杯奈雪の茶。", "zh"),
        ],
        *[("Los Angeles has 88 cities", "en"), ("José ordered 2 crème brûlées at the café", "en")],
        *[("東京駅3番線", "ja"), ("これは2つ", "ja"), ("Wir lieben 寿司 seit 3 Jahren", OTHER)],
    ],
)
def test_one_foreign_word_does_not_change_a_sentences_language(text, language):
    assert detect(text) == language


def test_each_sentence_has_its_language():
    assert spoken("We have 2. Wir haben 3 Tage. 我有4个。") == "We have two. Wir haben 3 Tage. 我有四个。"


def test_a_named_language_decides():
    assert [spoken("Gate 7", language_code(name)) for name in ("de-AT", "English")] == ["Gate 7", "Gate seven"]
    assert (language_code("Auto"), language_code("zh_CN")) == (None, "zh")


def test_a_text_with_no_letters_is_in_the_language_before_it():
    assert [detect("1, 2, 3.", before) for before in ("zh", OTHER, None)] == ["zh", OTHER, "en"]
    assert segments("Danke schön.\n\n25") == ["Danke schön.", "25."]


def test_the_voices_transcript_decides_where_the_text_gives_no_sign():
    assert spoken("Page 5", transcript="This is my voice.") == "Page five"
    assert spoken("Noch 5 Minuten", transcript="This is my voice.") == "Noch 5 Minuten"
    assert [spoken("25", transcript=words) for words in ("这是我的声音。", "Das ist meine Stimme.")] == ["二十五", "25"]
