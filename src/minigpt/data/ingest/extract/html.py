"""The main text of an HTML page. An element is kept unless there is evidence that it is boilerplate."""

import re

from lxml import etree

from minigpt.data.ingest.extract.errors import ExtractionError
from minigpt.data.ingest.extract.layout import CELL, LINE, NONE, PARAGRAPH, SPACE, TextBuilder

type Element = etree._Element

_INVISIBLE_TAGS = (
    *("title", "script", "style", "template", "svg", "iframe", "noembed", "audio", "video", "canvas"),
    *("select", "textarea", "rt", "rp", "annotation", "annotation-xml"),
)
_SEPARATORS = {
    **dict.fromkeys(("h1", "h2", "h3", "h4", "h5", "h6", "p", "pre", "blockquote", "hr"), PARAGRAPH),
    **dict.fromkeys(("article", "section", "main", "header", "footer", "aside", "nav"), PARAGRAPH),
    **dict.fromkeys(("table", "ul", "ol", "dl", "figure", "details", "address", "fieldset"), PARAGRAPH),
    **dict.fromkeys(("div", "li", "dt", "dd", "tr", "caption", "figcaption", "summary"), LINE),
    **dict.fromkeys(("center", "form", "legend", "dialog"), LINE),
    **dict.fromkeys(("td", "th"), CELL),
    "button": SPACE,
}
_WHITESPACE = re.compile(r"[ \t\r\n\f]{2,}|[\t\r\n\f]")
_C1_CONTROL = re.compile("[\x80-\x9f]")
_DOCUMENT_END = re.compile(r"</(?:body|html)\s*>", re.IGNORECASE)
_HIDDEN_STYLE = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
_BOILERPLATE_TAGS = {"nav", "dialog", "noscript"}
_BOILERPLATE_ROLES = {"navigation", "search", "menu", "menubar", "dialog", "alertdialog", "doc-toc"}
# Inside an article these hold its title, byline and notes. Outside, they belong to the site.
_LANDMARKS = {"header", "footer", "aside", "banner", "contentinfo", "complementary"}
_BOILERPLATE_NAME = re.compile(
    r"(?:^|\s)(?:(?:site|page|main|top|left|right|global|primary)[-_]?)?"
    r"(?:nav|navbar|navigation|menu|sidebar|footer|masthead|breadcrumbs?|pagination|toc|cookies?|consent"
    r"|ads?|advert|advertisement|share|social|related|newsletter|promo)"
    r"(?:[-_]?(?:banner|bar|notice|consent|links?|buttons|posts|articles|menu|wrapper|container|signup))?"
    r"(?:\s|$)",
    re.IGNORECASE,
)
_BOILERPLATE_LINK_CLASSES = {"headerlink", "mw-editsection", "skip-link"}
_NOTE_LINK = re.compile("footnote|endnote|noteref|backlink")
_MAX_LINK_DENSITY = 0.7


def extract_html(markup: str) -> str:
    root = parse_html(markup)
    _remove_boilerplate(root)
    text = render_text(root)
    # What remains outside <main> belongs to the site, unless it has the title or much of the text.
    mains = root.xpath("//main | //*[@role='main']")
    if len(mains) == 1 and (mains[0].find(".//h1") is not None or root.find(".//h1") is None):
        mains[0].tail = None
        main_text = render_text(mains[0])
        return main_text if len(main_text) > 0.7 * len(text) else text
    return text


def parse_html(markup: str) -> Element:
    """The tree of the elements that a browser displays."""
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    # Browsers read a page that declares ISO-8859-1 as cp1252, which has punctuation for these controls.
    markup = _C1_CONTROL.sub(lambda match: match[0].encode("latin-1").decode("cp1252", "ignore"), markup)
    # libxml2 drops what follows </html>, which browsers display.
    root = etree.fromstring(_DOCUMENT_END.sub("", markup).encode(), parser)
    if errors := parser.error_log.filter_from_fatals():
        raise ExtractionError("damaged", errors[0].message.strip())
    if root is None:
        return etree.Element("html")
    etree.strip_elements(root, *_INVISIBLE_TAGS, with_tail=False)
    for link in list(root.iter("a")):
        if _is_note_marker(link):
            link.clear(keep_tail=True)
    return root


def _is_note_marker(link: Element) -> bool:
    """Whether `link` is the number that refers to a footnote, or the arrow that leads back from one."""
    if "#" not in link.get("href", "") or len("".join(link.itertext()).strip()) > 5:
        return False
    kinds = " ".join(link.get(name, "") for name in ("class", "role", "epub:type"))
    return "sup" in (link.getparent().tag, *(child.tag for child in link)) or bool(_NOTE_LINK.search(kinds))


def _remove_boilerplate(root: Element) -> None:
    sizes = _measure_text(root)
    articles = root.xpath("//main | //article | //*[@role='main']")
    in_article = {element for article in articles for element in article.iter()}
    # Markup can mislead, as with an unclosed <nav>, so the elements around the main text are never removed.
    # The main text is the largest article, unless that is a small part of the page.
    main = max(articles, key=sizes.__getitem__, default=root)
    main = main if 5 * sizes[main][0] > sizes[root][0] else root
    protected = {main, *main.iterancestors()}
    protected.update(element for element in main.iter() if 2 * sizes[element][0] > sizes[main][0])
    boilerplate = []
    walker = etree.iterwalk(root, events=("start",))
    for _, element in walker:
        if element.tag in ("pre", "code"):  # syntax highlighters use arbitrary class names
            walker.skip_subtree()
        elif element not in protected and _is_boilerplate(element, element in in_article, *sizes[element]):
            boilerplate.append(element)
            walker.skip_subtree()
    for element in boilerplate:
        # The page's title is often in the site's header.
        title = element.find(".//h1") if element.tag == "header" else None
        element.clear(keep_tail=True)
        if title is not None and not sizes[title][1]:
            element.append(title)
            title.tail = None


def _measure_text(root: Element) -> dict[Element, tuple[int, int]]:
    """For each element, the character counts of its text outside links and inside links."""
    sizes: dict[Element, tuple[int, int]] = {}
    for element in reversed(list(root.iter())):
        size, link_size = len((element.text or "").strip()), 0
        for child in element:
            size += sizes[child][0] + len((child.tail or "").strip())
            link_size += sizes[child][1]
        is_link = element.tag == "a" and "href" in element.attrib
        sizes[element] = (0, size + link_size) if is_link else (size, link_size)
    return sizes


def _is_boilerplate(element: Element, in_article: bool, size: int, link_size: int) -> bool:
    tag, role, classes = element.tag, element.get("role"), element.get("class", "")
    if tag in ("html", "body", "main"):
        return False
    if tag in _BOILERPLATE_TAGS or role in _BOILERPLATE_ROLES:
        return True
    if tag == "button":  # in a heading or a sentence, its label is part of the text
        return element.getparent().tag not in ("p", "h2", "h3", "h4", "dt")
    if "hidden" in element.attrib or _HIDDEN_STYLE.search(element.get("style", "")):
        return role != "tabpanel"
    if not in_article and (tag in _LANDMARKS or role in _LANDMARKS):
        is_note = "note" in f"{classes} {role}"
        return not is_note and next(element.iterancestors("section", "blockquote", "figure"), None) is None
    if tag in ("a", "span"):
        is_skip_link = element.get("href", "").startswith("#") and (element.text or "").startswith("Skip to")
        return is_skip_link or not _BOILERPLATE_LINK_CLASSES.isdisjoint(classes.split())
    if tag not in ("div", "ul", "section", "aside", "table", "td", "form"):
        return False
    # Generators derive a section's id from its heading, so "navigation" can be the topic.
    is_section = tag == "section" or "section" in classes
    if _BOILERPLATE_NAME.search(classes if is_section else f"{classes} {element.get('id', '')}"):
        return True
    return (
        not in_article
        and link_size > _MAX_LINK_DENSITY * (size + link_size)
        and len(element.findall(".//a")) >= 3
    )


def render_text(root: Element) -> str:
    """Lay the text out as a browser does: whitespace is collapsed, except in <pre>."""
    builder = TextBuilder()
    pre_depth = item_depth = cell_depth = 0
    for event, element in etree.iterwalk(root, events=("start", "end")):
        tag, is_start = element.tag, event == "start"
        depth_change = 1 if is_start else -1
        text = element.text if is_start else element.tail
        separator = _SEPARATORS.get(tag, NONE)
        if tag == "pre":
            pre_depth += depth_change
            text = text.removeprefix("\n") if text and is_start else text
        elif tag == "li":
            item_depth += depth_change
        elif tag in ("td", "th"):
            cell_depth += depth_change
        elif tag == "br" and is_start:
            builder.add_line_break()
        elif cell_depth and separator in (LINE, PARAGRAPH) and len(element.getparent()) == 1:
            separator = SPACE  # the only paragraph of a cell stays in its row
        elif item_depth and separator == PARAGRAPH:
            separator = LINE
        builder.add_separator(separator)
        if pre_depth:
            builder.add_text(text)
        elif text:
            text = _WHITESPACE.sub(" ", text)
            builder.add_separator(SPACE if text[0] == " " else NONE)
            builder.add_text(text.strip(" "))
            builder.add_separator(SPACE if text[-1] == " " else NONE)
    return builder.get_text()
