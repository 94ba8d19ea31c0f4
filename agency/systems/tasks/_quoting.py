"""Fitting texts into a prompt, each under a heading that says which task or call it is from."""

from collections.abc import Sequence

from agency.systems._run import Run

Quote = tuple[str, str]  # A heading and a text.


def size(quotes: Sequence[Quote], cut_to: int | None = None) -> int:
    return sum(len(heading) + len(text[:cut_to]) for heading, text in quotes)


async def quote(
    run: Run,
    what: str,
    quotes: Sequence[Quote],
    limit: int,
    about: str = "",
    *,
    most: int | None = None,
    least: int = 120,
    separator: str = "\n",
) -> list[str]:
    """Return quotes of about `limit` characters in all. The longest texts are cut first, and no heading is.

    If they do not fit, the first quotes go, until `most` or fewer are left with `least` characters for each.
    """
    kept, shown = list(quotes), []
    if size(kept) > limit:
        kept = kept[-(most or len(kept)) :]
        excess = size(kept, least) - limit
        while len(kept) > 1 and excess > 0:
            excess -= size([kept.pop(0)], least)
        if left_out := len(quotes) - len(kept):
            await run.report_cut(what)
            shown = [f"[There is no room for {left_out} more.]"]
    room = limit - sum(len(heading) for heading, _ in kept)
    texts = {}
    for done, index in enumerate(sorted(range(len(kept)), key=lambda index: len(kept[index][1]))):
        share = room // (len(kept) - done)
        texts[index] = await run.fit_text(what, kept[index][1], max(share, 0), about=about)
        room -= len(texts[index])
    return shown + [f"{heading}{separator}{texts[index]}" for index, (heading, _) in enumerate(kept)]
