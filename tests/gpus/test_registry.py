from uuid import uuid4

from tests.support.scripts import run


def test_the_largest_entries_fit_in_a_name_and_read_back():
    source = """
        from dataclasses import astuple
        from tfalloc_magic.gpus import registry as board
        uuid = "MIG-" + "0123456789abcdef0123-" + "f" * 15
        entries = [
            board.Reservation(4_194_304, uuid, 2**40, "waiting", 4_194_303, 2**58, 10**8),
            board.Label(4_194_304, "template", 4_194_303, 10**6, 2 * 10**9),
        ]
        postings = [board.Posting(entry) for entry in entries]
        labels, reservations = board.read()
        tell([astuple(e) for e in reservations + labels] == [astuple(e) for e in entries])
        for posting in postings:
            posting.withdraw()
        tell(board.read())
    """
    assert run(source, {"_TFALLOC_REGISTRY": uuid4().hex[:6]}).told == [True, [[], []]]
