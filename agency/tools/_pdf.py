"""The text of a PDF."""

import io

_MAX_CHARS = 10 * 2**20  # Pages can share one compressed stream, so a small file can hold any amount.


class UnreadablePdf(Exception):
    """Its message is the cause, to follow the file's name."""


def is_pdf(data: bytes) -> bool:
    return data.startswith(b"%PDF-")


def pdf_text(data: bytes) -> str:
    """Return the text of the pages, with an empty line between them."""
    import pypdf

    pages, size = [], 0
    try:
        for page in pypdf.PdfReader(io.BytesIO(data)).pages:
            pages.append(page.extract_text().strip())
            size += len(pages[-1])
            if size > _MAX_CHARS:
                break
    except pypdf.errors.FileNotDecryptedError:
        raise UnreadablePdf("is an encrypted PDF, which needs a password") from None
    except pypdf.errors.DependencyError as error:
        raise UnreadablePdf(f"is an encrypted or compressed PDF that needs a package ({error})") from None
    except Exception as error:  # Besides its own errors, pypdf raises KeyError, TypeError and others.
        raise UnreadablePdf(f"is a damaged PDF ({type(error).__name__}: {error})") from None
    if size > _MAX_CHARS:
        raise UnreadablePdf(f"is a PDF with more than {_MAX_CHARS} characters of text")
    if size == 0:
        raise UnreadablePdf("is a PDF with no text. Its pages may be scanned images")
    # A font's table can give lone surrogates, which no request could carry.
    return "\n\n".join(filter(None, pages)).encode(errors="replace").decode()
