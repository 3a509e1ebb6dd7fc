"""Text extraction from HTML, PDF, DOCX, EPUB, notebook and subtitle files, in worker processes."""
