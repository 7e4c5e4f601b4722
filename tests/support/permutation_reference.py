"""The permutation of docs/randperm.md, in Python's integers."""

WORD = 2**32


def philox(counter, key):
    (x, y, z, w), (low, high) = counter, key
    for _ in range(10):
        first, second = divmod(0xD2511F53 * x, WORD), divmod(0xCD9E8D57 * z, WORD)
        x, y, z, w = second[0] ^ y ^ low, second[1], first[0] ^ w ^ high, first[1]
        low, high = (low + 0x9E3779B9) % WORD, (high + 0xBB67AE85) % WORD
    return x, y, z, w


def halves(value):
    return value % WORD, value // WORD % WORD


def random_blocks(n, seed, stream):
    root = philox((*halves(stream), *halves(n + 2**63)), halves(seed))
    return lambda index, attempt=0: philox((index, attempt, *root[2:]), root[:2])


def shuffle(n, seed, stream=0):
    """The permutation, and how many draws were rejected."""
    block = random_blocks(n, seed, stream)
    values, rejected = list(range(n)), 0
    for step in range(n):
        attempt = 0
        while True:
            target, rest = divmod(block(step // 4, attempt)[step % 4] * (step + 1), WORD)
            if rest >= WORD % (step + 1):
                break
            attempt += 1
        rejected += attempt
        values[step], values[target] = values[target], values[step]
    return values, rejected


def shift(value, added, flipped, modulus):
    spread = (value * 0x9E3779B1 + added) % WORD
    return (spread ^ (spread >> 16) ^ flipped) * 0x85EBCA6B % WORD * modulus // WORD


def rounds_for(n):
    return 12 if 2**19 < n <= 2**32 else 24


def values_at(positions, n, seed, stream=0):
    if n <= 1024:
        values = shuffle(n, seed, stream)[0]
        return [values[position] for position in positions]
    block = random_blocks(n, seed, stream)
    keys = [block(pair) for pair in range(rounds_for(n) // 2)]
    columns = 1 << (n - 1).bit_length() // 2
    rows = -(-n // columns)

    def value_at(cell):
        row, column = divmod(cell, columns)
        for x, y, z, w in keys:
            column = (column + shift(row, x, y, columns)) % columns
            row = (row + shift(column, z, w, rows)) % rows
        cell = row * columns + column
        return cell if cell < n else value_at(cell)

    return [value_at(position) for position in positions]
