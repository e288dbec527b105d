import random

from kvrouter.state.index.chains import Chains


def prefixes(random_source):
    """A chain in which each key stands for all that comes before it."""
    steps = random_source.choices("ab", weights=[5, 1], k=random_source.randrange(12))
    return [hash(tuple(map(ord, steps[: end + 1]))) for end in range(len(steps))]


def runs_below(run):
    return sum(1 + runs_below(child) for child in run.children.values())


def test_chains_agree_with_a_set_of_their_keys_and_stay_compact():
    source, chains, added = random.Random(0), Chains(), []
    for _ in range(3000):
        if source.random() < len(added) / 12:
            chains.remove(added.pop(source.randrange(len(added)))[1])
        else:
            added.append((keys := prefixes(source), chains.add(keys)))
        known, asked = {key for keys, _ in added for key in keys}, prefixes(source)
        limit = source.randint(0, len(asked))
        assert chains.distinct_keys == len(known)
        assert chains.depth(asked, limit) == len(known.intersection(asked[:limit]))
        assert runs_below(chains._root) <= 2 * len(added)
