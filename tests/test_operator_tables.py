from benchmarks import operator_tables


def test_the_manual_lists_the_current_rules():
    page = operator_tables.PAGE.read_text()
    current = operator_tables.filled(page, "rules", operator_tables.rules())
    assert page == current, "Run: python benchmarks/operator_tables.py"
