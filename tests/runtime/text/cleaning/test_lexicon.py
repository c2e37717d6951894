import pytest

from speechrt import InputError
from speechrt.request import Request
from speechrt.text.cleaning.cleaner import entries_used
from speechrt.text.cleaning.lexicon import Lexicon
from speechrt.text.cleaning.lexicon_file import read_lexicon
from tests.helpers.text import cleaned

LEXICON = {"SQL": "sequel", "SQL Server": "the server", "nginx": "engine x", "US": "you ess", "don": "dawn"}
LEXICON |= {"C#": "see sharp", ".NET": "dot net", "行长": "杭长", "👍": "yes", "breath": "air", "3": "SQL"}


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("SQL, MySQL, SQLite and SQL's", "sequel, MySQL, SQLite and sequel's"),
        ("**SQL**\nand SQL\n Server", "sequel and the server"),
        ("Nginx NGINX, US and us", "engine x engine x, you ess and us"),
        ("Don, don't", "dawn, don't"),
        ("C# on ASP.NET 👍", "see sharp on ASP dot net yes"),
        ("王行长用SQL查", "王杭长用sequel查"),
        ("breath [breath] [SQL](a/SQL) [pause:3s] 3 3.5", "air [breath] sequel [pause:3s] SQL 3.5"),
    ],
)
def test_whole_words_are_replaced_once_with_the_longest_match_first(written, read):
    assert cleaned(written, LEXICON) == cleaned(list(written), LEXICON) == read


def test_the_first_lexicon_decides_between_matches_of_one_length():
    assert cleaned("SQL and SQL Server on nginx", {"SQL": "ess"}, LEXICON) == "ess and the server on engine x"


def test_a_text_needs_only_the_entries_that_it_uses():
    assert entries_used(Lexicon(LEXICON), "SQL Server, not MySQL", strips=True) == (("SQL Server", "the server"),)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'written,spoken\nSQL,sequel\nNo.,"no, thanks"\n'),
        ("a.csv", 'SQL, sequel\n\nNo.,"no, thanks",\n'),
        ("a.csv", "\ufeffMy words;;\r\nSpoken;Written;Note\r\nsequel;SQL;a, b\r\n;;\r\nno, thanks;No.\r\n"),
        ("a.txt", "SQL\tsequel\nNo.\tno, thanks"),
        ("a.json", '{"SQL": "sequel", "No.": " no,  thanks"}'),
        ("a.json", '[{"written": "SQL", "spoken": "sequel"}, {"spoken": "no, thanks", "written": "No."}]'),
    ],
)
def test_files_as_users_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_lexicon(tmp_path / name) == (("SQL", "sequel"), ("No.", "no, thanks"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "written,spoken\nSQL\n", "line 2: .* needs both"),
        ("a.csv", "a,b\nNo.,no, thanks\n", "line 2: there are more cells"),
        ("a.csv", 'a,"b\nc,d\n', "close its quotes"),
        ("a.csv", "a,b\na,c\n", "two spoken forms"),
        ("a.csv", "written,spoken\n", "lists nothing"),
        ("a.json", '{"a": "b", "a": "c"}', "two spoken forms"),
        ("a.json", '{"a": 1}', "strings"),
        ("a.json", '[{"word": "a"}]', "lacks a form"),
        ("a.json", "5", "does not map"),
        ("a.json", '{"a": "b",}', "not JSON"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_lexicon(tmp_path / name)


@pytest.mark.parametrize("lexicon", ["SQL", {"": "a"}, {"a" * 101: "b"}, {"a": "\ud800"}])
def test_a_request_refuses_a_bad_lexicon(lexicon):
    with pytest.raises(InputError, match="lexicon"):
        Request("Hi", lexicon=lexicon)
