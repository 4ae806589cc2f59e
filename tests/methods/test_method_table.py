from tests.docs import method_table


def test_the_manuals_table_of_methods_is_current():
    assert method_table.PAGE.read_text() == method_table.render(), method_table.__doc__
