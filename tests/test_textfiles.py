import pytest

from kenroute.errors import InputError
from kenroute.textfiles import decode

TEXT = "Café, „Gruß“ and «\xa0été\xa0» for €2\nseñor"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_the_usual_encodings(encoding):
    assert decode(TEXT.replace("\n", "\r\n").encode(encoding), "a") == TEXT


@pytest.mark.parametrize("opening", ["", "\ufeff"])
def test_a_stray_byte_spoils_nothing_else(opening):
    data = f"{opening}São 東京 ".encode() + b"caf\xe9 " + "señor 東京".encode()
    assert decode(data, "a").endswith("São 東京 café señor 東京")


@pytest.mark.parametrize("data", [b"\x89PNG\0\0", b"\0\1", b"a\x81b", "abc".encode("utf-16")[:-1]])
def test_what_is_no_text_is_refused(data):
    with pytest.raises(InputError, match="save it as UTF-8"):
        decode(data, "a")
