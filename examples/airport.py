"""A task of two dependent calls: a booking names a flight, and the flight has a gate.

`python examples/airport.py > airport.jsonl` writes its questions. The example agents share its two tools.
"""

import json
import random

_random = random.Random(0)
GATES = {f"{_random.choice(['KL', 'BA', 'AF', 'LH'])}{n}": _random.randint(10, 99) for n in range(1000, 2000)}
FLIGHTS = {f"R{n}": flight for n, flight in zip(range(300, 900), _random.sample(list(GATES), 600), strict=True)}

INSTRUCTIONS = "Call find_flight with the booking, then find_gate with that flight, and then say the gate."


def find_flight(booking: str) -> str:
    """Give the flight of a booking.

    Args:
        booking: The booking's code.
    """
    return json.dumps({"flight": FLIGHTS[booking]} if booking in FLIGHTS else {"error": "no such booking"})


def find_gate(flight: str) -> str:
    """Give the gate of a flight.

    Args:
        flight: The flight's number.
    """
    return json.dumps({"gate": GATES[flight]} if flight in GATES else {"error": "no such flight"})


if __name__ == "__main__":
    for booking, flight in FLIGHTS.items():
        print(json.dumps({"prompt": f"My booking is {booking}. Which gate do I go to?", "answer": GATES[flight]}))
