"""Fails if a Rust name in a release's docs is gone from the crate's docs, or has other types.

Usage: rust_names.py RELEASE_TREE RELEASE_RUSTDOC PRESENT_RUSTDOC

It reads rustdoc's HTML, because only a nightly toolchain writes JSON.
"""

import html
import re
import sys
from pathlib import Path

from user_docs import UserDocs, words

DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
MEMBERS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r'id="method\.(\w+)" class="method">.*?<h4 class="code-header">(.*?)</h4>',
        r'id="variant\.(\w+)" class="variant">.*?<h3 class="code-header">(.*?)</h3>',
        r'id="structfield\.(\w+)" class="structfield.*?<code>(.*?)</code>',
    )
]


def signature(markup: str) -> str:
    """With the crate's types by their public paths, and without what no caller depends on."""
    markup = re.sub(r'<a [^>]*title="\w+ (seedbank::[\w:]+)">\w+</a>', r"\1", markup)
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())
    text = re.sub(r"^pub (const )?|(?<!&)\bmut (?=\w+[:,)])|\b[a-z_]\w*: ", "", text)
    return text.replace("( ", "(").replace(", )", ")")


def public_api(rustdoc: Path) -> dict[tuple[str, ...], str]:
    api = {it.parent.relative_to(rustdoc).parts: "mod" for it in rustdoc.rglob("index.html")}
    for page in rustdoc.rglob("*.*.html"):
        markup = page.read_text()
        # The page at an item's private path only redirects.
        if declaration := DECLARATION.search(markup):
            kind, name = page.stem.split(".")
            path = (*page.parent.relative_to(rustdoc).parts, name)
            api[path] = signature(declaration[1]) if kind == "fn" else kind
            for pattern in MEMBERS:
                api |= {(*path, member): signature(it) for member, it in pattern.findall(markup)}
    return api


def main(release: Path, release_rustdoc: Path, present_rustdoc: Path) -> None:
    shown = words(UserDocs(release).spans(beside="Rust"))
    old, new = public_api(release_rustdoc), public_api(present_rustdoc)
    guarded = sorted(path for path in old if path and shown.issuperset(path[-2:]))
    if not any("fn " in old[path] for path in guarded):
        sys.exit("found no documented Rust function; has rustdoc's markup changed?")
    broken = [path for path in guarded if new.get(path) != old[path]]
    for path in broken:
        print(f"seedbank::{'::'.join(path)} was `{old[path]}`, and is `{new.get(path, 'gone')}`")
    print(f"Rust: {len(guarded)} documented names, {len(broken)} broken")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
