import pytest

from ledger.account import Account


def holding(*entries):
    account = Account()
    account.entries.extend(entries)
    return account


def test_balance():
    assert holding().balance() == 0
    assert holding(50, -20).balance() == 30


def test_deposit():
    account = holding(5)
    account.deposit(20)
    assert account.entries == [5, 20]
    with pytest.raises(ValueError):
        account.deposit(0)


def test_withdraw():
    account = holding(50)
    account.withdraw(50)
    assert account.entries == [50, -50]


def test_withdraw_refused():
    account = holding(50)
    for cents in (51, 0, -1):
        with pytest.raises(ValueError):
            account.withdraw(cents)
    assert account.entries == [50]


def test_transfer():
    source, target = holding(50), holding()
    source.transfer(target, 20)
    with pytest.raises(ValueError):
        source.transfer(target, 31)
    assert (source.entries, target.entries) == ([50, -20], [20])
