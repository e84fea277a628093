import pytest

from nodestage.system.text import decode_text, decode_unicode


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("form", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["7", "°", "BMW\n", "é.jpg,猫\r\n1.jpg,🐱\r\n"])
def test_every_form_of_unicode_is_read_however_short(text, form, mark):
    data = (mark + text).encode(form)
    assert decode_text(data) == decode_unicode(data) == text


@pytest.mark.parametrize(
    ("data", "text"), [(b"\xe9", "é"), (b"\x93x\x94 \x80", "“x” €"), (b"\xe9 \x81", "é \ufffd")]
)
def test_other_bytes_are_windows_1252_unless_only_unicode_will_do(data, text):
    assert decode_text(data) == text
    with pytest.raises(UnicodeDecodeError):
        decode_unicode(data)
