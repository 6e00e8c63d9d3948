"""An account that cannot be overdrawn."""


class Account:
    def __init__(self):
        """Start with `entries`, the list of signed amounts, empty."""
        self.entries = []

    def balance(self):
        """Return the sum of self.entries."""
        return sum(self.entries)

    def deposit(self, cents):
        """Add an entry. Raise ValueError unless cents is positive."""
        if cents <= 0:
            raise ValueError("the amount must be positive")
        self.entries.append(cents)

    def withdraw(self, cents):
        """Add a negative entry. Raise ValueError unless cents is positive and within the balance."""
        if not 0 < cents <= self.balance():
            raise ValueError("the amount must be positive and covered")
        self.entries.append(-cents)

    def transfer(self, other, cents):
        """Move cents to another account. If that is refused, neither changes."""
        self.withdraw(cents)
        other.deposit(cents)
