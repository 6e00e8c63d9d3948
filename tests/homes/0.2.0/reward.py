def score(completion):
    return sum(map(ord, completion)) % 5 / 4
