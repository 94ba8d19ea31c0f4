from slug import slug

CASES = {
    "Hello": "hello",
    "Two Words": "two-words",
    "Route 66": "route-66",
    "  Spaced   out ": "spaced-out",
    "What? No!": "what-no",
}

wrong = {title: slug(title) for title, wanted in CASES.items() if slug(title) != wanted}
print(f"FAIL: {len(wrong)} of {len(CASES)}: {wrong}" if wrong else "PASS")
