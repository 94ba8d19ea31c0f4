import pypdf
import pytest

from agency import ToolError
from agency.tools import Files, _pdf

from support.helpers import use
from support.pdfs import pdf


def test_a_pdf_is_known_by_its_first_bytes(tmp_path):
    (tmp_path / "report").write_bytes(pdf("One.", "", "Two."))
    (tmp_path / "notes.pdf").write_text("Plain text about %PDF-1.7")
    (tmp_path / "no-printing.pdf").write_bytes(pdf("Anyone may read this.", password=""))
    files = Files(tmp_path)
    assert files.read("report") == "One.\n\nTwo."
    assert files.read("notes.pdf") == "Plain text about %PDF-1.7"
    assert files.read("no-printing.pdf") == "Anyone may read this."


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pdf("Text.")[:200], "a damaged PDF"),
        (pdf("Text.").replace(b"/Pages", b"/Other"), "a damaged PDF"),
        (pdf("Text.", password="secret"), "an encrypted PDF"),
        (pdf("", " "), "a PDF with no text"),
        (pdf("x" * 60, "x" * 60), "a PDF with more than 100 characters"),
    ],
    ids=["cut", "no pages", "encrypted", "empty", "long"],
)
def test_a_pdf_that_cannot_be_read_names_the_cause(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(_pdf, "_MAX_CHARS", 100)
    (tmp_path / "a.pdf").write_bytes(data)
    with pytest.raises(ToolError, match=rf"^a\.pdf is {cause}"):
        Files(tmp_path).read("a.pdf")


async def test_paging_extracts_once_and_a_changed_file_again(tmp_path, monkeypatch):
    opened, reader = [], pypdf.PdfReader
    monkeypatch.setattr(pypdf, "PdfReader", lambda stream: opened.append(stream) or reader(stream))
    files = Files(tmp_path)
    for count, ending in enumerate(["rest", "more"], 1):
        (tmp_path / "a.pdf").write_bytes(pdf("a" * 16_000 + ending))
        assert (await use(files, action="read", path="a.pdf")).text.endswith("offset=16000.]")
        assert (await use(files, action="read", path="a.pdf", offset=16_000)).text == ending
        assert len(opened) == count
