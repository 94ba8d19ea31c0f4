def test_the_page_on_the_log(manual):
    run = manual.run_page("docs/log.md", "It left today.")
    first, totals = run.out.splitlines()
    assert first == "ok gpt-6-luna It left today."
    assert totals.split()[1:4] == ["clerk", "gpt-6-luna", "1"]
