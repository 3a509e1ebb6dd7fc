"""Why a document yields no text."""

_REMEDIES = {
    "damaged": "Copy it again, or correct its extension.",
    "encrypted": "Save a copy without the password or DRM.",
    "invalid encoding": "To skip it without a message, add it to data.exclude.",
    "no text": "If it consists of scanned images, run OCR on it first, for example with ocrmypdf.",
    "unsupported format": "Save it as .docx, .pdf, .csv or .txt, for example with: soffice --convert-to pdf",
    "too large": "Split it, or convert it to .txt.",
    "timeout": "Split it, or convert it to .txt.",
    "out of memory": "Split it, or convert it to .txt.",
}


class ExtractionError(Exception):
    """`reason` is the key under which the file is counted in `Files.skipped`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail.rstrip(".")

    def format_message(self, name: str) -> str:
        cause = f"{self.reason} ({self.detail})" if self.detail else self.reason
        return f"Cannot read {name}: {cause}. {_REMEDIES[self.reason]}"
