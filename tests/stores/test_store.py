"""The conformance suite: what every store must do at the seam."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_idem.model.rows import NEVER, ZERO, Counts, Row
from celery_idem.stores import KEEP_DUE, Change, Claim, Part, Wakeups, Write

from ..conftest import NAME, on_server

READY, RUNNING = 'ready|||["t","q"]', 'running|||["t","q"]'
A, B, C, PAUSE, KEY = (letter * 32 for letter in "abcde")


@pytest.fixture
def store(local):
    return local.engine.store


def put(store, id, due=1, index=READY, token="", add=ZERO, data="data"):
    assert store.commit(Change("v1", [Write(id, "", index, due, token, data, add)])).conflicts is None


def claim(store, token="t"):
    return store.commit(Change("claim", claim=Claim(READY, RUNNING, token, 99, PAUSE))).claimed


def test_a_row_reads_back_as_written(store):
    data = "naïve 🐍 '%s' \\ \n\" ;--"
    put(store, A, due=NEVER + 1_800_000_000_000_001, add=Counts(1, 2, 3, 4, 5, 6), data=data)
    expected = Row(A, "v1", READY, NEVER + 1_800_000_000_000_001, "", Counts(1, 2, 3, 4, 5, 6), data)
    assert store.read([A, B]) == {A: expected}


@pytest.mark.parametrize(
    "stale",
    [
        {"writes": [Write(A, "", READY, 1, "", "new")]},
        {"writes": [Write(A, "V1", READY, 1, "", "new")]},
        {"writes": [Write(A, "old", "", 0, "", "")]},
        {"writes": [Write(A, "v1", READY, 1, "", "new", was_due=7)]},
        {"writes": [Write(A, "v1", READY, 1, "", "new", was_joined=1)]},
        {"checks": [(A, "old")]},
        {"checks": [(A, "")]},
    ],
)
def test_a_change_with_one_stale_row_applies_nothing(store, stale):
    put(store, A)
    before = store.read([A])
    writes = [Write(B, "", READY, 1, "", "new"), *stale.get("writes", ())]
    parts, take = [Part("o", "n", "", 0, "x")], Claim(READY, RUNNING, "t", 9, PAUSE)
    change = Change("v2", writes, stale.get("checks", ()), parts, [(C, Counts(1))], claim=take)
    assert store.commit(change).conflicts == before
    assert store.read([A, B]) == before
    assert store.parts("o", ["n"]) == {}


def test_a_change_sent_twice_meets_its_own_version(store):
    change = Change("mine", [Write(A, "", READY, 1, "", "x")])
    assert store.commit(change).conflicts is None
    assert store.commit(change).conflicts[A].version == "mine"


def test_a_key_is_held_by_one_row_and_passes_to_another_in_one_change(store):
    store.commit(Change("v1", [Write(A, "", READY, 1, "", "a", key=KEY), Write(B, "", READY, 2, "", "b")]))
    held = store.read([A])
    assert store.commit(Change("v2", [Write(C, "", READY, 3, "", "c", key=KEY)])).conflicts == held
    takes = Write(B, "v1", READY, 2, "", "b", key=KEY, takes_key=True)
    assert store.commit(Change("v2", [takes, Write(A, "stale", READY, 1, "", "a")])).conflicts == held
    assert store.holders([KEY, PAUSE]) == [held[A]]
    assert store.commit(Change("v2", [takes, Write(A, "v1", READY, 1, "", "a")])).conflicts is None
    assert [(row.id, row.key) for row in store.holders([KEY])] == [(B, KEY)]
    change = Change("v3", [Write(C, "", READY, 3, "", "c", key=KEY), Write(B, "v2", "", 0, "", "")])
    assert (store.commit(change).conflicts, [row.id for row in store.holders([KEY])]) == (None, [C])
    store.commit(Change("v4", [Write(C, "v3", "", 0, "", "")]))
    assert (store.holders([KEY]), store.read([A])[A].key) == ([], "")


def test_one_of_many_rows_that_ask_for_a_key_at_once_gets_it(store):
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda v: store.commit(Change(v, [Write(v * 32, "", READY, 1, "", v, key=KEY)])), "01234567")
    assert sum(reply.conflicts is None for reply in replies) == len(store.page(READY, (0, ""), 9, 9)) == 1


def test_a_row_keeps_the_time_of_its_first_claim(store):
    store.commit(Change("v1", [Write(A, "", READY, 1, "", "a", key=KEY), Write(B, "", READY, 2, "", "b", started=5)]))
    take = Change("v2", claim=Claim(READY, RUNNING, "t", 99, PAUSE, 7))
    claimed = [store.commit(take).claimed for _ in range(2)]
    assert [(row.id, row.key, row.started) for row in claimed] == [(A, KEY, 7), (B, "", 5)]
    assert store.read([A, B]) == {row.id: row for row in claimed}


def test_a_missing_row_is_reported_as_none(store):
    assert store.commit(Change("v2", [Write(A, "v1", READY, 1, "", "x")])).conflicts == {A: None}


def test_claims_take_the_earliest_row_once(store):
    put(store, B, due=2)
    put(store, A, due=3)
    assert claim(store) == Row(B, "claim", RUNNING, 99, "t", ZERO, "data")
    put(store, C, due=1)
    assert {claim(store, "u").id, claim(store, "u").id} == {A, C}
    assert claim(store) is None
    assert [row.id for row in store.held("t")] == [B]
    assert store.indexes() == {RUNNING: 99}


def test_concurrent_claims_never_share_a_row(store):
    ids = [f"{n:032x}" for n in range(100)]
    store.commit(Change("v1", [Write(id, "", READY, n + 1, "", "x") for n, id in enumerate(ids)]))
    with ThreadPoolExecutor(4) as pool:
        taken = pool.map(lambda token: [row.id for row in iter(lambda: claim(store, token), None)], "wxyz")
    assert sorted(id for some in taken for id in some) == ids


def test_one_of_many_concurrent_inserts_wins(store):
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda v: store.commit(Change(v, [Write(A, "", READY, 1, "", v)])), "stuvwxyz")
    assert sum(reply.conflicts is None for reply in replies) == 1


@pytest.mark.stores("postgres")
def test_the_store_reads_committed_whatever_the_databases_default(store):
    on_server("postgres", f"ALTER DATABASE {NAME} SET default_transaction_isolation=serializable")
    try:
        store.close()
        assert store._query("SHOW transaction_isolation") == [("read committed",)]
        test_concurrent_claims_never_share_a_row(store)
    finally:
        on_server("postgres", f"ALTER DATABASE {NAME} RESET default_transaction_isolation")


def test_a_pause_row_stops_claims_and_hints(store):
    put(store, A)
    put(store, PAUSE, index="flag")
    assert claim(store) is None
    assert store.wakeups([Wakeups(READY, PAUSE)], 10)[0].ready == 0


def test_renewal_moves_only_the_holders_rows_and_only_forwards(store):
    put(store, A, 10, RUNNING, "t")
    put(store, B, 10, RUNNING, "u")
    store.renew(["t", "x"], 50)
    store.renew(["t"], 20)
    assert {id: (row.due, row.version) for id, row in store.read([A, B]).items()} == {A: (50, "v1"), B: (10, "v1")}
    store.commit(Change("v2", [Write(A, "v1", RUNNING, KEEP_DUE, "t", "edited")]))
    assert store.read([A])[A].due == 50
    store.commit(Change("v3", [Write(A, "v2", READY, 5, "", "released")]))
    store.renew(["t"], 70)
    assert (store.read([A])[A].due, store.held("t")) == (5, [])


def test_a_row_is_drained_exactly_when_its_last_open_member_ends(store):
    put(store, A, due=NEVER + 5, add=Counts(open=2))
    assert not store.commit(Change("v2", counts=[(A, Counts(-1, 1)), (B, Counts(-1, 1))])).drained
    assert (store.read([A])[A].version, store.read([A])[A].due) == ("v1", NEVER + 5)
    assert list(store.commit(Change("v3", counts=[(A, Counts(-1, 0, 1))])).drained) == [A]
    assert not store.commit(Change("v4", counts=[(A, Counts(duplicates=1))])).drained
    assert store.read([A, B]) == {A: Row(A, "v3", READY, 5, "", Counts(0, 1, 1, 0, 1), "data")}
    store.commit(Change("v5", [Write(A, "v3", READY, 5, "", "data", Counts(3))]))
    assert store.read([A])[A].counts == Counts(3, 1, 1, 0, 1)


def test_parts_are_listed_by_tag_moved_deleted_and_dropped(store):
    parts = [Part("o", f"n{n}", "PENDING", n, f"d\n{n}") for n in range(12)]
    store.commit(
        Change("v", parts=[*parts, Part("O", "n0", "PENDING", 0, "other"), Part("o", "big", "", 0, "x" * 10**6)])
    )
    store.commit(Change("v", parts=[Part("o", "n9", "SUCCESS", 9, "done"), Part("o", "n8", "", 0, "")]))
    assert store.tagged("o", "PENDING", 6, 2) == [parts[7], parts[10]]
    assert store.tagged("o", "SUCCESS", -1, 9) == [Part("o", "n9", "SUCCESS", 9, "done")]
    assert {name: len(part.data) for name, part in store.parts("o", ["big", "n8"]).items()} == {"big": 10**6}
    store.commit(Change("v", drops=["o"]))
    assert (store.tagged("o", "PENDING", -1, 9), store.parts("o", ["big"])) == ([], {})
    assert len(store.tagged("O", "PENDING", -1, 9)) == 1


def test_pages_and_counts_follow_due_then_id(store):
    for id, due in ((C, 5), (A, 5), (B, 5), (PAUSE, 9)):
        put(store, id, due)

    def ids(*args):
        return [row.id for row in store.page(READY, *args)]

    assert ids((0, ""), 8, 2) == [A, B]
    assert ids((5, B), 9, 9) == [C, PAUSE]
    assert ids((99, ""), 0, 2) == [PAUSE, C]
    assert ids((5, C), 0, 9) == [B, A]
    assert store.count([(READY, 5, 9), (READY, 6, 10), (RUNNING, 0, 99)]) == [3, 1, 0]
    assert store.count([]) == []


def test_numbers_for_wakeups_are_handed_out_only_within_the_window(store):
    put(store, A, due=7)
    put(store, B, due=8)

    def ask(index=READY, cap=10, **fields):
        return store.wakeups([Wakeups(index, PAUSE, **fields)], cap)[0]

    assert ask(touched=10, pace=30, take=5, window=5) == Wakeups(READY, PAUSE, 5, 0, 10, 30, 2, 7, 5)
    assert ask(touched=11, take=1, window=5) == Wakeups(READY, PAUSE, 5, 0, 10, 30, 2, 7, 0)
    assert ask(touched=12, seen=4, take=2, window=3) == Wakeups(READY, PAUSE, 7, 4, 12, 30, 2, 7, 2)
    assert [ask(touched=13, seen=seen).seen for seen in (3, 8)] == [4, 4]
    assert [ask(RUNNING, cap, touched=1, take=1, window=1).take for cap in (10, 0)] == [0, 1]


def test_time_is_in_microseconds_and_moves_on(store):
    first = store.time()
    assert 1.7e15 < first <= store.time() < NEVER


def test_indexes_are_listed_by_name_a_few_at_a_time_and_emptied_ones_do_not_count(store):
    names = [f"{READY}{number}" for number in range(6)]
    store.commit(Change("first", [Write(f"row-{n}", "", name, n, "", "data") for n, name in enumerate(names)]))
    store.commit(Change("second", [Write(f"row-{n}", "first", "", 0, "", "") for n in (1, 2, 3)]))
    assert store.indexes([(READY, names[5])], 2) == {names[0]: 0, names[4]: 4}
    assert store.indexes([(names[0], "z"), ("a", "b")], 1) == {names[4]: 4}
