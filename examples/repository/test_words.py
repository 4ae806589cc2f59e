import unittest

from words import most_common


class MostCommonTest(unittest.TestCase):
    def test_case_is_ignored_and_ties_are_in_order(self):
        self.assertEqual(most_common("b a B c A", 2), [("a", 2), ("b", 2)])

    def test_no_words(self):
        self.assertEqual(most_common(" ", 3), [])
