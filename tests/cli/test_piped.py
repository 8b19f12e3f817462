import pytest

from shoal.cli.piped import decode_text
from shoal.errors import ShoalError

TEXT = "Привет, 世界 🦀\n\tcafé — naïve\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_unicode_files_read_alike_whatever_saved_them(encoding, mark, newline):
    assert decode_text((mark + TEXT.replace("\n", newline)).encode(encoding)) == TEXT


def test_utf_32_is_not_mistaken_for_utf_16():
    assert decode_text(TEXT.encode("utf-32")) == TEXT


def test_a_character_cut_in_two_at_the_end_is_dropped():
    assert decode_text("ab🦀".encode()[:-1]) == "ab"


def test_a_log_loses_its_colour_codes_and_a_stray_zero_byte():
    assert decode_text(b"\x1b[1;31mFAILED\x1b[0m a[0]\0 m\n") == "FAILED a[0] m\n"


def test_a_stray_byte_does_not_spoil_a_utf_8_file(capsys):
    assert decode_text(b"\xff" + TEXT.encode()) == "\ufffd" + TEXT
    assert "replaced" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["A “naïve” menu for 5 €\n", "un café"])
def test_western_windows_text_is_read_with_a_notice(capsys, text):
    assert decode_text(text.encode("cp1252")) == text
    assert "Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Привет, мир", "cp1251"), ("こんにちは世界", "shift_jis"), ("x = 1  # 你好世界", "gbk")],
)
def test_another_legacy_encoding_must_be_named_and_is_not_guessed(text, encoding):
    with pytest.raises(ShoalError, match="--encoding"):
        decode_text(text.encode(encoding))
    assert decode_text(text.encode(encoding), encoding) == text


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", bytes(64), bytes(range(256))])
def test_a_binary_file_is_refused(data):
    with pytest.raises(ShoalError, match="not UTF-8 or UTF-16 text"):
        decode_text(data)
