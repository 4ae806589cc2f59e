import pytest

from evograft import Task
from evograft.core import secrets
from evograft.core.privacy import find_private_values
from evograft.operators.reflect import example_answer

PRIVATE = {
    "an e-mail address": ["Write to ana.lee+x@mail.example.org.", "<JOSÉ@example.de>"],
    "a card number": [
        "Charged twice on 4111 1111 1111 1111",
        "card 4111111111111111, thanks",
        "5555-5555-5555-4444 12/26",
        "4111 1111 1111 1111 123",
        "In 2024 4111 1111 1111 1111 was stolen",
        "Amex 3782 822463 10005",
        "卡号4111111111111111被扣款",
    ],
    "an IBAN": [
        "Pay DE89 3704 0044 0532 0130 00 by Friday",
        "GB82WEST12345698765432",
        "be68 5390 0754 7034 and soon",
    ],
    "a phone number": [
        "I am on +44 20 7946 0958.",
        "+14155552671",
        "Order 5120 +44 20 7946 0958",
        "(415) 555-2671",
        "try 415-555-2671 or so",
        "Ring 020 7946 0958",
        "06 12 34 56 78",
        "Call me at 4155552671",
        "Tel: 555-0134",
    ],
    "a national id": [
        "It is 078-05-1120.",
        "SSN: 078051120",
        "passport number X1234567",
        "QQ 12 34 56 C",
    ],
    "a secret": [
        "key sk-" + "a1" * 12,
        "AKIA" + "A1" * 8,
        "my password is hunter22!",
        "postgres://admin:s3cret@db/main",
        "Authorization: Bearer abc123def456",
    ],
}
HARMLESS = [
    "Due 2024-03-04, or 03/04/2024, or 04.03.2024 at 10:30:15",
    "2024-03-04 1030 and 01-02-2024 1200",
    "Call on 2024-03-04, or call at 10.30",
    "Total $1,234,567.89, or 1 234 567,89 €, up +12345678.90",
    "The phone is 1299.99 and the mobile plan 120",
    "Invoice INV-2024-000123, invoice no. 415-555-2671, order 4111111111111111",
    "Order 112-3456789-1234567 and SKU 123-45-6789",
    "ISBN 978-3-16-148410-0, EAN 4006381333931",
    "What is 4155552671 + 1234567890? And 12 +34567890123?",
    "900-250-1000 = ?",
    "Sort 12 415 555 2671 8",
    "pi is 3.4111111111111111",
    "4111 1111 1111 1112",
    "DE89 3704 0044 0532 0130 01",
    "At 1700000000000 from 192.168.100.200, version 10.15.7",
    "550e8400-e29b-41d4-a716-446655440000",
    "3 apples @ 4.50, logo@2x.png, @ana",
    "My password is wrong, and my passport is lost",
    "Use sk-learn-compatible-estimators-only",
]


@pytest.mark.parametrize(("kind", "text"), [(k, t) for k, texts in PRIVATE.items() for t in texts])
def test_private_data_is_found_anywhere_in_a_row(kind, text):
    rows = Task(text, "yes"), Task("Hi", {"a": [text]}), Task("Hi", "yes", fields={"note": text})
    for row in rows:
        assert kind in find_private_values(row).values()
        assert example_answer(row) == ""


@pytest.mark.parametrize("text", HARMLESS)
def test_dates_amounts_references_and_sums_are_not_private(text):
    assert find_private_values(Task(text, text)) == {}
    assert example_answer(Task(text, "yes")) == "yes"


def test_a_columns_name_says_what_bare_digits_are():
    assert find_private_values(Task("Hi", fields={"customer_phone": 4155552671}))
    assert find_private_values(Task("Hi", {"ssn": "078051120"}))
    assert not find_private_values(Task("Hi", fields={"invoice": 4155552671}))


def test_a_known_secret_is_private(monkeypatch):
    monkeypatch.setattr(secrets, "_known", ["correct horse battery"])
    assert [*find_private_values(Task("It is correct horse battery")).values()] == ["a secret"]
